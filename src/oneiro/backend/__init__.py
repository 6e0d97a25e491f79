"""PyTorch plumbing that world models, policies and trainers share."""
