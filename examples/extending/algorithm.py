"""Adds an algorithm: reward-weighted regression, which needs no gradient of the world model.

Run this file in place of `oneiro`, or import it before you call Oneiro from Python:

    python algorithm.py train --world world --out run --algorithm rwr --options samples 16
"""

import sys
from dataclasses import dataclass

import torch
from torch import Tensor

from oneiro.algorithms.residual.base import Algorithm
from oneiro.algorithms.residual.optimise import Bursts, optimise
from oneiro.algorithms.residual.registry import ALGORITHMS
from oneiro.cli.main import main
from oneiro.core.errors import require_positive
from oneiro.world_model.latent.transitions import FOLDS


class RewardWeightedRegression(Algorithm):
    """It tries K residuals in each of B recorded states, and imitates those that do best."""

    @dataclass(frozen=True)
    class Settings:
        samples: int = 8
        noise: float = 0.3
        """The standard deviation of the samples around the actor's own residual."""
        temperature: float = 0.05

        def __post_init__(self) -> None:
            require_positive(self, "samples", "noise", "temperature")

    def train(self) -> Bursts:
        self.options = self.settings.checked_options()
        weights = self.actor.parameters(), self.settings.learning_rate, 0.0
        return optimise(self._loss, [weights], self.settings.iterations)

    def _loss(self) -> Tensor:
        device = self.data.latents.device
        rows = torch.randint(len(self.data), (self.settings.batch,), device=device)
        latents = self.data.latents[rows]  # [B, Z]
        residuals = self.actor(latents).expand(self.options.samples, -1, -1)  # [K, B, D]
        tried = (residuals.detach() + self.options.noise * torch.randn_like(residuals)).clamp(-1, 1)

        returns = self._returns(latents.expand(self.options.samples, -1, -1), tried)
        self.imagined_return.copy_(returns.mean(dim=(0, 1)))
        scores = (returns * self.event_weights).sum(dim=2)  # [K, B]
        weights = (scores / self.options.temperature).softmax(dim=0)
        return (weights * (residuals - tried).square().mean(dim=2)).sum(dim=0).mean()

    @torch.no_grad()
    def _returns(self, latents: Tensor, residuals: Tensor) -> Tensor:
        """[K, B, E] after one imagined chunk and then the critic, averaged over the ensemble."""
        states = latents.flatten(0, 1).expand(FOLDS, -1, -1)
        played = residuals.flatten(0, 1).expand(FOLDS, -1, -1)
        rollout = self.world.imagine(states, lambda _: played, steps=1)
        last = self.world.critic(rollout.latents[-1]).sigmoid()
        returns = rollout.returns(last, self.world.config.discount).mean(dim=0)
        return returns.unflatten(0, latents.shape[:2])


ALGORITHMS["rwr"] = RewardWeightedRegression

if __name__ == "__main__":
    sys.exit(main())
