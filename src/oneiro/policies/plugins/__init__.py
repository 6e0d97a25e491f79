"""Policies whose code is not ours: the user's `module:factory`, and LeRobot's SmolVLA."""
