"""Networks that both policies and world models are built from."""
