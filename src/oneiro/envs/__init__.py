"""Real environments. Nothing here imports torch."""
