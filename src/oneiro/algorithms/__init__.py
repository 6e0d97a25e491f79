"""What learns in a latent world model: the model itself, and a residual policy."""
