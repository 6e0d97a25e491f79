"""The residual method: a bounded correction to a frozen policy, from a latent world model."""
