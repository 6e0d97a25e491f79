"""An actor-critic on short imagined rollouts from recorded frames."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from oneiro.algorithms import critic
from oneiro.algorithms.optimise import Bursts, optimise
from oneiro.algorithms.settings import ActorCriticSettings
from oneiro.nn.actor import Actor
from oneiro.world_model.model import LatentWorld
from oneiro.world_model.transitions import FOLDS, FoldSampler, Transitions

ACTOR_WEIGHT_DECAY = 0.01
# Standard deviations: on the residual in imagination, and on the recorded latent states.
EXPLORATION, INPUT_NOISE = 0.25, 0.2
# A return counts as the ensemble's mean, less this many of its standard deviations.
PESSIMISM = 0.5


class ActorCritic:
    """The actor follows the gradient of the imagined return, through the world model."""

    def __init__(
        self, world: LatentWorld, actor: Actor, data: Transitions, settings: ActorCriticSettings
    ) -> None:
        self._world, self._actor, self._data, self._settings = world, actor, data, settings
        self._returns = data.returns(world.config.discount)
        # A demonstration's return is not one that a residual could earn, nor can it be imitated.
        self._sample = FoldSampler(data, data.within_reach)
        self._outcomes = data.outcomes[data.episodes]  # [N, E]
        self._successes = (data.within_reach & self._outcomes[:, 0]).nonzero()[:, 0]
        self._members = torch.arange(FOLDS, device=data.folds.device)[:, None]
        self._event_weights = torch.zeros_like(data.events[0])
        self._event_weights[0] = 1
        self.imagined_return = torch.zeros_like(data.events[0])
        """[E] in the latest step."""

    def train(self) -> Bursts:
        groups = [
            (self._actor.parameters(), self._settings.learning_rate, ACTOR_WEIGHT_DECAY),
            (self._world.critic.parameters(), critic.LEARNING_RATE, critic.WEIGHT_DECAY),
        ]
        return optimise(self._loss, groups, self._settings.iterations)

    def weigh_violations(self, multipliers: Sequence[float]) -> None:
        """A Lagrange multiplier for each kind of violation, against 1 for success."""
        self._event_weights[1:] = -torch.tensor(multipliers)

    def _loss(self) -> Tensor:
        world, settings = self._world, self._settings
        rows = self._draw(len(self._data))
        starts = self._noisy(rows).expand(FOLDS, -1, -1)
        rollout = world.imagine(starts, self._actor, settings.rollout, EXPLORATION)
        last = world.critic(rollout.latents[-1], frozen=True).sigmoid()
        returns = rollout.returns(last, world.config.discount)  # [M, B, E]
        self.imagined_return.copy_(returns.detach().mean(dim=(0, 1)))

        # All members play the same starts, so their spread shows what the episodes leave open.
        scores = (returns * self._event_weights).sum(dim=2)
        worth = scores.mean(dim=0) - PESSIMISM * (scores.var(dim=0) + 1e-6).sqrt()
        size = rollout.residuals.square().mean()
        actor_loss = settings.penalty * size + settings.imitation * self._departure() - worth.mean()
        return actor_loss + self._critic_loss(rows, starts, returns.detach())

    def _departure(self) -> Tensor | float:
        """From the residuals of real successes. It guards against what the latent state omits."""
        if not len(self._successes):
            return 0.0
        rows = self._successes[self._draw(len(self._successes))]
        errors = (self._actor(self._noisy(rows)) - self._data.residuals[rows]).square().mean(dim=1)
        # A success is worth imitating only as far as its violations do not outweigh it.
        worth = (self._outcomes[rows] * self._event_weights).sum(dim=1).clamp(min=0)
        return (worth * errors).sum() / worth.sum().clamp(min=1)

    def _critic_loss(self, rows: Tensor, starts: Tensor, imagined: Tensor) -> Tensor:
        real = self._sample(self._settings.batch)
        latents = torch.cat([starts, self._data.latents[real]], dim=1)
        errors = critic.critic_errors(
            self._world, latents, torch.cat([imagined, self._returns[real]], dim=1)
        )
        of_imagined, of_real = errors.chunk(2, dim=1)
        may_learn = self._data.folds[rows] != self._members
        return (of_real.mean() + (of_imagined * may_learn).mean()) / 2

    def _draw(self, count: int) -> Tensor:
        return torch.randint(count, (self._settings.batch,), device=self._members.device)

    def _noisy(self, rows: Tensor) -> Tensor:
        latents = self._data.latents[rows]
        return latents + INPUT_NOISE * torch.randn_like(latents)
