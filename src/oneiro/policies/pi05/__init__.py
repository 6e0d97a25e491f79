"""The π0.5 policy, and the checkpoint layouts that it is published in."""
