"""An actor-critic on short imagined rollouts from recorded frames."""

from __future__ import annotations

import torch
from torch import Tensor

from oneiro.algorithms.residual import critic
from oneiro.algorithms.residual.base import Algorithm
from oneiro.algorithms.residual.optimise import Bursts, optimise
from oneiro.algorithms.residual.settings import AlgorithmSettings
from oneiro.nn.actor import Actor
from oneiro.world_model.latent.model import LatentWorld
from oneiro.world_model.latent.transitions import FOLDS, FoldSampler, Transitions

ACTOR_WEIGHT_DECAY = 0.01
# Standard deviations: on the residual in imagination, and on the recorded latent states.
EXPLORATION, INPUT_NOISE = 0.25, 0.2
# A return counts as the ensemble's mean, less this many of its standard deviations.
PESSIMISM = 0.5
# The actor begins as a copy of the behaviour prior, if there is one.
COPYING_STEPS, COPYING_LEARNING_RATE = 1000, 2e-3


class ActorCritic(Algorithm):
    """The actor follows the gradient of the imagined return, through the world model."""

    def __init__(
        self, world: LatentWorld, actor: Actor, data: Transitions, settings: AlgorithmSettings
    ) -> None:
        super().__init__(world, actor, data, settings)
        self._returns = data.returns(world.config.discount)
        # A demonstration's return is not one that a residual could earn, nor can it be imitated.
        self._sample = FoldSampler(data, data.within_reach)
        self._outcomes = data.outcomes[data.episodes]  # [N, E]
        self._successes = (data.within_reach & self._outcomes[:, 0]).nonzero()[:, 0]
        self._members = torch.arange(FOLDS, device=data.folds.device)[:, None]
        self._follows_prior = world.prior is not None and settings.prior > 0

    def train(self) -> Bursts:
        if self._follows_prior:
            weights = self.actor.parameters(), COPYING_LEARNING_RATE, ACTOR_WEIGHT_DECAY
            for _ in optimise(self._copying_loss, [weights], COPYING_STEPS):
                pass
        groups = [
            (self.actor.parameters(), self.settings.learning_rate, ACTOR_WEIGHT_DECAY),
            (self.world.critic.parameters(), critic.LEARNING_RATE, critic.WEIGHT_DECAY),
        ]
        return optimise(self._loss, groups, self.settings.iterations)

    def _loss(self) -> Tensor:
        world, settings = self.world, self.settings
        rows = self._draw(len(self.data))
        starts = self._noisy(rows).expand(FOLDS, -1, -1)
        rollout = world.imagine(starts, self.actor, settings.rollout, EXPLORATION)
        last = world.critic(rollout.latents[-1], frozen=True).sigmoid()
        returns = rollout.returns(last, world.config.discount)  # [M, B, E]
        self.imagined_return.copy_(returns.detach().mean(dim=(0, 1)))

        # All members play the same initial states, so their spread shows what the data leave open.
        scores = (returns * self.event_weights).sum(dim=2)
        worth = scores.mean(dim=0) - PESSIMISM * (scores.var(dim=0) + 1e-6).sqrt()
        size = rollout.residuals.square().mean()
        actor_loss = settings.penalty * size + settings.imitation * self._departure() - worth.mean()
        if self._follows_prior:
            gaps = world.prior_gaps(starts[0], rollout.residuals[0, 0])
            actor_loss = actor_loss + settings.prior * gaps.square().mean()
        return actor_loss + self._critic_loss(rows, starts, returns.detach())

    def _copying_loss(self) -> Tensor:
        latents = self._noisy(self._draw(len(self.data)))
        return self.world.prior_gaps(latents, self.actor(latents)).square().mean()

    def _departure(self) -> Tensor | float:
        """From the residuals of real successes. It guards against what the latent state omits."""
        if not len(self._successes):
            return 0.0
        rows = self._successes[self._draw(len(self._successes))]
        errors = (self.actor(self._noisy(rows)) - self.data.residuals[rows]).square().mean(dim=1)
        # A success is worth imitating only as far as its violations do not outweigh it.
        worth = (self._outcomes[rows] * self.event_weights).sum(dim=1).clamp(min=0)
        return (worth * errors).sum() / worth.sum().clamp(min=1)

    def _critic_loss(self, rows: Tensor, starts: Tensor, imagined: Tensor) -> Tensor:
        real = self._sample(self.settings.batch)
        latents = torch.cat([starts, self.data.latents[real]], dim=1)
        errors = critic.critic_errors(
            self.world, latents, torch.cat([imagined, self._returns[real]], dim=1)
        )
        of_imagined, of_real = errors.chunk(2, dim=1)
        may_learn = self.data.folds[rows] != self._members
        return (of_real.mean() + (of_imagined * may_learn).mean()) / 2

    def _draw(self, count: int) -> Tensor:
        return torch.randint(count, (self.settings.batch,), device=self._members.device)

    def _noisy(self, rows: Tensor) -> Tensor:
        latents = self.data.latents[rows]
        return latents + INPUT_NOISE * torch.randn_like(latents)
