"""Recorded episodes: LeRobot datasets, and the starts mined from them."""
