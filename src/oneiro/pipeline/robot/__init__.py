"""A robot with no simulator, whose episodes a person records and labels."""
