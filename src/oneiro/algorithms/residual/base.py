"""What every way of training a residual in a latent world model offers.

Shapes: E events. Event 0 is success, and the others are violations.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from oneiro.algorithms.residual.optimise import Bursts
from oneiro.algorithms.residual.settings import AlgorithmSettings
from oneiro.nn.actor import Actor
from oneiro.world_model.latent.model import LatentWorld
from oneiro.world_model.latent.transitions import Transitions


class Algorithm(ABC):
    """Its caller logs the progress, updates the Lagrange multipliers and saves the actor."""

    @dataclass(frozen=True)
    class Settings:
        """An algorithm's own, which a user gives as `options`."""

    def __init__(
        self, world: LatentWorld, actor: Actor, data: Transitions, settings: AlgorithmSettings
    ) -> None:
        self.world, self.actor, self.data, self.settings = world, actor, data, settings
        self.event_weights = torch.zeros_like(data.events[0])
        """[E] what each event is worth. The actor should maximise the weighted return."""
        self.event_weights[0] = 1
        self.imagined_return = torch.zeros_like(data.events[0])
        """[E] in the latest step, for the log. Update it in place."""

    @abstractmethod
    def train(self) -> Bursts:
        """Trains `actor` for `settings.iterations` steps, and yields every few of them."""

    def weigh_violations(self, multipliers: Sequence[float]) -> None:
        """A Lagrange multiplier for each kind of violation, against 1 for success."""
        self.event_weights[1:] = -torch.tensor(multipliers)
