"""RoboCasa365. `kinds` and `spec` run on our side, and the rest in its interpreter."""
