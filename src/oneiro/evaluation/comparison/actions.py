"""How far a new policy's actions lie from the old one's on the same frames."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from oneiro.core.limits import MotionLimits, bound_shares
from oneiro.core.residual import MOST_CHUNK
from oneiro.core.spec import ActionSpec

# Of half an action's range. A joint that hardly moved has a bound that any policy would exceed.
LEAST_UNIT = 0.05
# What a policy whose own weights were trained may change, in units of the residual's bound.
LARGEST_TUNED_CHANGE = 2.0


@dataclass(frozen=True)
class LargestChange:
    """Of the number in an action that changed most for its bound."""

    name: str
    mean: float
    unit: float
    """The residual's bound. Like `mean`, it is in the robot's units."""
    frames: int

    @property
    def bounds(self) -> float:
        return self.mean / self.unit

    def __str__(self) -> str:
        return (
            f"On {self.frames} recorded frames, the new policy moves {self.name} by "
            f"{self.mean:.3g} on average from where the old one puts it"
        )


def action_change(
    old: np.ndarray, new: np.ndarray, action: ActionSpec, limits: MotionLimits | None
) -> LargestChange:
    """From each policy's [N, K, D] chunks, of which only the first actions count."""
    steps = min(old.shape[1], new.shape[1], MOST_CHUNK)
    means = np.abs(new[:, :steps] - old[:, :steps]).mean(axis=(0, 1))
    means = np.where(np.isnan(means), np.inf, means)
    units = np.maximum(bound_shares(action, limits), LEAST_UNIT) * action.scale
    worst = int(np.argmax(means / units))
    return LargestChange(action.names[worst], float(means[worst]), float(units[worst]), len(old))
