"""What every trainer shares: optimisers, the fitting loop, ranks and logs."""
