"""What a latent world model expects of a residual in real episodes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

import torch
from torch import Tensor

from oneiro.world_model.model import LatentWorld
from oneiro.world_model.transitions import FOLDS, Transitions, held_out

NEAREST_SHARE, FEWEST_NEAREST = 0.2, 20
# Of the imagined change in an event's log-odds, this share is believed.
CREDIT = 0.3
SUREST = 0.05


@dataclass(frozen=True)
class Estimate:
    rates: Tensor
    """[E] the share of episodes with each event."""
    episodes: int
    """The recorded ones that it rests on."""


@torch.no_grad()
def estimate(
    world: LatentWorld, data: Transitions, act: Callable[[Tensor], Tensor], task: int | None = None
) -> Estimate:
    """A policy that was trained in a model finds its faults, so whole imagined episodes flatter.

    This begins from the real outcomes of the recorded episodes that were played most as `act` would
    play. It then adds a share of what imagination changes when `act` replaces their actions.
    """
    gaps = (world.clipped(data.latents, act(data.latents)) - data.residuals).square()
    among = data.within_reach[data.first_rows]
    if task is not None:
        among = among & (data.tasks[data.first_rows] == task)
    candidates = among.nonzero()[:, 0]
    wanted = max(FEWEST_NEAREST, round(NEAREST_SHARE * len(candidates)))
    nearest = candidates[data.mean_by_episode(gaps).mean(dim=1)[candidates].argsort()[:wanted]]

    first = data.first_rows[nearest]
    change = _log_odds(world, data, first, act) - _log_odds(
        world, data, first, _replay(data, first)
    )
    recorded = (data.outcomes[nearest].sum(dim=0) + 0.5) / (len(nearest) + 1)
    return Estimate((recorded.logit() + CREDIT * change).sigmoid(), len(nearest))


def _log_odds(
    world: LatentWorld, data: Transitions, first: Tensor, act: Callable[[Tensor], Tensor]
) -> Tensor:
    """[E] in whole episodes from these rows, each imagined by the member that never saw it."""
    rollout = world.imagine(data.latents[first].expand(FOLDS, -1, -1), act, world.config.horizon)
    chances = rollout.returns(torch.zeros_like(rollout.events[0]), discount=1.0)
    return held_out(chances, data.folds[first]).mean(dim=0).logit(SUREST)


def _replay(data: Transitions, first: Tensor) -> Callable[[Tensor], Tensor]:
    """The recorded residuals, and none once an episode has ended."""
    steps = count()

    def act(latents: Tensor) -> Tensor:
        step = next(steps)
        recorded = data.residuals[(first + step).clamp(max=len(data) - 1)]
        return (recorded * (step <= data.remaining[first, None])).expand(FOLDS, -1, -1)

    return act
