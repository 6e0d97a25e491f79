"""The two kinds of world model: video, and latent."""
