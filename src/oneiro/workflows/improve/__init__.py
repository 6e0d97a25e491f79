"""`improve` by fine-tuning: rounds of collect, refit, audit, train and eval."""
