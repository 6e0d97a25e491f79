"""CodeWorld-Safe's bundle: two cameras, a cost model, a state regressor and keyframes."""
