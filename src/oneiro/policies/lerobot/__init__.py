"""The names, settings and processors in the files of a LeRobot checkpoint."""
