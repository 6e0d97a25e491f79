"""Fine-tuning: the policy's own weights are trained in a video world model."""
