"""The sizes by which a large policy's memory and time are planned."""

from __future__ import annotations

from dataclasses import dataclass

# Up to this many weights, a policy is held in fp32 and behaviour cloning trains all of it.
LARGEST_SMALL = 500_000_000


@dataclass(frozen=True)
class Footprint:
    """The work and the activations are those of one call on one row."""

    weights: int
    trained_weights: int
    """The weights that learn when there are no adapters."""
    adapter_weights_per_rank: int
    acting_flop: float
    scoring_flop: float
    """The forward pass of an update."""
    kept_numbers: int
    """The activations that the backward pass needs."""
    scored_tokens: int

    @property
    def is_large(self) -> bool:
        return self.weights > LARGEST_SMALL
