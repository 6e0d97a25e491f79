"""Codecs turn one camera's frames into latents and back."""
