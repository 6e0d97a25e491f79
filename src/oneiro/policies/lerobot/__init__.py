"""LeRobot's checkpoints: reading their files, and having LeRobot run them as frozen policies."""
