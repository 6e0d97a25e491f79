"""Supervised training: behaviour cloning, and fitting a world model."""
