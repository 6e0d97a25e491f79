"""PyTorch plumbing that worlds, policies and trainers share."""
