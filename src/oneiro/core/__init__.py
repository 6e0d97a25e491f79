"""Specs, protocols, errors and files. Needs only NumPy, so that any simulator can import it."""
