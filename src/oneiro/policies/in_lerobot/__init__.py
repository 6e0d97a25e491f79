"""Vetting any LeRobot checkpoint, and having LeRobot itself run it as a frozen policy."""
