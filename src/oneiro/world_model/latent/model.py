"""An ensemble that predicts the next latent state, success and violations.

Shapes: M members, B rows, Z latent size, D action size, E events. Event 0 is success. With cost
channels, event 1 is a violation of any of them, and one event for each channel follows.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oneiro.nn.ensemble import Ensemble
from oneiro.nn.prior import BehaviourPrior
from oneiro.nn.projection import LEAST_MOTION, Projection
from oneiro.world_model.latent.config import LatentWorldConfig
from oneiro.world_model.latent.transitions import FOLDS

# Exploration moves the residual by about a third of its bound; this brings that to unit scale.
RESIDUAL_GAIN = 3.0
# Events are rare, so their logits begin here.
EVENT_PRIOR = -3.0


class Rollout(NamedTuple):
    latents: Tensor  # [T + 1, M, B, Z]
    residuals: Tensor  # [T, M, B, D]
    events: Tensor  # [T, M, B, E] probabilities

    def returns(self, last: Tensor, discount: float) -> Tensor:
        """[M, B, E] the discounted chance of each event, given [M, B, E] values at the end.

        An event counts once, and success ends the episode.
        """
        later = last
        for events in reversed(self.events.unbind()):
            goes_on = F.pad(1 - events[..., :1].expand_as(events[..., 1:]), (1, 0), value=1.0)
            later = events + (1 - events) * goes_on * discount * later
        return later


class LatentWorld(nn.Module):
    """The latent state holds the base policy's next chunk, so imagination never calls the base."""

    bound: Tensor

    def __init__(self, config: LatentWorldConfig) -> None:
        super().__init__()
        self.config, self.projection = config, Projection(config.spec, config.size)
        latent, events = self.projection.size, len(config.events)
        inputs, outputs = latent + config.spec.action.size, self.projection.changing + events
        self.dynamics = Ensemble(FOLDS, inputs, config.size.hidden, outputs)
        self.critic = Ensemble(FOLDS, latent, config.size.hidden, events)
        self.register_buffer("bound", torch.tensor(config.bound))
        self.prior: BehaviourPrior | None = None
        if config.size.waypoints:
            self.prior = BehaviourPrior(self.projection.progress_size, config.spec.action.size)

    @property
    def unit(self) -> Tensor:
        """[D] of the waypoints and the prior: the bound in the robot's units, but never tiny."""
        return self.bound.clamp(min=LEAST_MOTION) * self.projection.action_scale

    def prior_gaps(self, latents: Tensor, residuals: Tensor) -> Tensor:
        """[..., D] from the residuals that would bring the proposal nearest to the prior."""
        assert self.prior is not None
        projection = self.projection
        motion = self.unit * self.prior(torch.cat(projection.progress_in(latents), dim=-1))
        missing = (motion - projection.motion_in(latents)) / (self.bound * projection.action_scale)
        return (residuals - torch.clamp(missing, -1, 1)) * self.prior.steered

    def forward(
        self, latents: Tensor, residuals: Tensor, frozen: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The next [M, B, Z] latent states, and the [M, B, E] logits of the chunk's events."""
        changing = self.projection.changing
        outputs = self.dynamics(torch.cat([latents, RESIDUAL_GAIN * residuals], dim=2), frozen)
        change = F.pad(outputs[..., :changing], (0, self.config.size.tasks))
        return latents + change, outputs[..., changing:] + EVENT_PRIOR

    def imagine(
        self, latents: Tensor, act: Callable[[Tensor], Tensor], steps: int, noise: float = 0.0
    ) -> Rollout:
        """Each member plays its [M, B, Z] states. `act` gives residuals in units of the bound.

        All members get the same draws of `noise` on those. No gradient reaches the model.
        """
        visited, residuals, logits = [latents], [], []
        for _ in range(steps):
            residuals.append(act(visited[-1]))
            played = residuals[-1]
            if noise:
                played = played + noise * torch.randn_like(played[:1])
            following, events = self(visited[-1], self.clipped(visited[-1], played), frozen=True)
            visited.append(following)
            logits.append(events)
        return Rollout(torch.stack(visited), torch.stack(residuals), torch.stack(logits).sigmoid())

    def clipped(self, latents: Tensor, residuals: Tensor) -> Tensor:
        """What is left of them once the actions are clipped to their range."""
        proposal = self.projection.proposal_in(latents).clamp(-1, 1)
        added = residuals * self.bound * self.projection.free
        actions = (proposal + added.unsqueeze(-2)).clamp(-1, 1)
        return (actions - proposal).mean(dim=-2) / self.bound
