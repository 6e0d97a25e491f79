"""Policies whose code is not ours, such as the user's `module:factory`."""
