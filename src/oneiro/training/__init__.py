"""What every trainer shares: optimisers, the fitting loop, checkpoints and logs."""
