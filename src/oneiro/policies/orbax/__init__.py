"""openpi's JAX checkpoints, read and written without JAX."""
