"""What LeRobot keeps beside a checkpoint's weights. Nothing here imports it."""
