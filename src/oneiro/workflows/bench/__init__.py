"""`bench world` and `bench train`, and the random world models that they time."""
