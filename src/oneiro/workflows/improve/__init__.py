"""`improve`: rounds of collect, refit, audit, train and eval."""
