"""Whether a policy is better or safer than its baseline, and planning that test."""
