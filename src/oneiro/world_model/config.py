"""What a latent world model's `world.json` holds. Readable without PyTorch."""
from __future__ import annotations

import math
from dataclasses import dataclass

from oneiro.core.budgets import ANY
from oneiro.core.spec import Spec
from oneiro.nn.projection import LatentSize


@dataclass(frozen=True)
class LatentWorldConfig:
    spec: Spec
    size: LatentSize
    chunk: int
    max_steps: int
    hidden: int = 256
    @property
    def events(self):
        channels = self.spec.cost_channels
        return ("success", *([ANY, *channels] if channels else []))
    @property
    def horizon(self): return math.ceil(self.max_steps / self.chunk)
    @property
    def discount(self): return max(0.95, 1 - 1 / self.horizon)
