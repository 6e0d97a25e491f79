"""The residual method: fitting a latent world model, and training a residual in it."""
