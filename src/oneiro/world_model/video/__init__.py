"""The learned world model, and the environment that it imagines."""
