"""Learning: GRPO, the residual method, and supervised fitting of policies and world models."""
