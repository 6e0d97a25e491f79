"""What a latent world model's `world.json` holds. Readable without PyTorch."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from oneiro.core.budgets import ANY
from oneiro.core.errors import require_range
from oneiro.core.files import read_document
from oneiro.core.limits import MotionLimits, bound_shares
from oneiro.core.residual import LATENT_WORLD, BaseRecord
from oneiro.core.spec import WORLD_FILE, Spec
from oneiro.data.instructions import task_key
from oneiro.nn.sizes import LatentSize

SUCCESS = "success"
LEAST_DISCOUNT = 0.95
# A joint that no demonstration moves has a bound of 0, and residuals are divided by theirs.
LEAST_BOUND = np.float32(1e-4)


@dataclass(frozen=True)
class LatentWorldConfig:
    spec: Spec
    size: LatentSize
    chunk: int
    """Actions in one step of the model."""
    max_steps: int
    base: BaseRecord | None = None
    """The policy whose proposals it predicts. Without one, those are the recorded actions."""
    datasets: tuple[str, ...] = ()
    """Where it was fitted from, so that it can be fitted again for another policy."""
    episodes: tuple[str, ...] = ()
    """A hash of each, in the order of the stored transitions."""
    instructions: tuple[str, ...] = ()
    seen_scenes: tuple[str, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)
    limits: MotionLimits | None = None
    """For a real robot. A simulator limits motion by itself."""

    def __post_init__(self) -> None:
        require_range(self, "chunk", "max_steps", low=1, high=10**6)
        if self.limits:
            self.limits.require_size(self.spec.action.size)

    def task_of(self, instruction: str) -> int:
        """Its place among `instructions`, or -1."""
        keys, key = list(map(task_key, self.instructions)), task_key(instruction)
        return keys.index(key) if key in keys else -1

    @property
    def bound(self) -> np.ndarray:
        """[D] a residual's unit, where an action's range spans -1 to 1."""
        return np.maximum(bound_shares(self.spec.action, self.limits), LEAST_BOUND)

    @property
    def events(self) -> tuple[str, ...]:
        channels = self.spec.cost_channels
        return SUCCESS, *([ANY, *channels] if channels else [])

    @property
    def horizon(self) -> int:
        """Calls of the policy in the longest episode."""
        return math.ceil(self.max_steps / self.chunk)

    @property
    def discount(self) -> float:
        return max(LEAST_DISCOUNT, 1 - 1 / self.horizon)


def read_latent_config(folder: Path) -> LatentWorldConfig:
    return read_document(folder / WORLD_FILE, LATENT_WORLD, LatentWorldConfig)
