"""CodeWorld-Safe's bundle: a world of two cameras, with a cost model and a state regressor."""
