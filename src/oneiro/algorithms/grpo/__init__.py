"""GRPO: advantages, losses and the trainer."""
