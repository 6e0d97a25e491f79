"""Resolving a command's settings from defaults, a stored run, a recipe and overrides."""
