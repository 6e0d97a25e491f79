"""Supervised training: cloning a policy and fitting a world."""
