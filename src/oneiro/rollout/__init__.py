"""Running a policy in an environment, real or imagined."""
