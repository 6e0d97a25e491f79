"""The latent world model. The video one is in `video`."""
