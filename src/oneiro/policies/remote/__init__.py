"""Policies behind a server: openpi's, RPent's or our own. They need no torch."""
