"""Measured results, their statistics and the verdict."""
