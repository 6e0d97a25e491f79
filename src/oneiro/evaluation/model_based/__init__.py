"""Estimating a policy's success inside a world model, which gives no verdict."""
