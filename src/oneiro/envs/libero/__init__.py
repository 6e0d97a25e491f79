"""LIBERO, and its fork LIBERO-Safety. `kinds` runs on our side, the rest in their interpreter."""
