"""Recorded episodes: LeRobot datasets, and the initial states mined from them."""
