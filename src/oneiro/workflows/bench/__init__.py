"""`bench world` and `bench train`, and the random worlds that they time."""
