"""Policies, and loading them from folders."""
