"""What a latent world model expects of a residual in real episodes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

import torch
from torch import Tensor

from oneiro.world_model.latent.model import LatentWorld
from oneiro.world_model.latent.transitions import FOLDS, Transitions, held_out

# The share of an imagined change in log-odds that came true on the validation tasks.
CREDIT = 0.35
# No imagined rate counts as nearer than this to 0 or 1.
SUREST = 0.05
FEWEST_EPISODES = 10

Act = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Estimate:
    rates: list[float]
    """The share of episodes with each event."""
    episodes: int
    """The recorded ones that it rests on."""


@torch.no_grad()
def estimate(world: LatentWorld, data: Transitions, act: Act, task: int | None = None) -> Estimate:
    """A policy that was trained in a model finds its faults, so whole imagined episodes flatter.

    This begins from the real outcomes of the dataset that was played most as `act` would play. It
    then adds a share of what imagination changes when `act` replaces the recorded residuals.
    """
    episodes = _nearest_dataset(world, data, act, task)
    first = data.first_rows[episodes]
    before, after = (_log_odds(world, data, first, one) for one in (_replay(data, first), act))
    recorded = (data.outcomes[episodes].sum(dim=0) + 0.5) / (len(episodes) + 1)
    success, *unsafe = (recorded.logit() + CREDIT * (after - before)).sigmoid().tolist()
    # A violation of any channel is at least as likely as that of one.
    return Estimate([success, max(unsafe), *unsafe[1:]] if unsafe else [success], len(episodes))


def _nearest_dataset(world: LatentWorld, data: Transitions, act: Act, task: int | None) -> Tensor:
    """Its episodes. Single episodes are not chosen, since a residual is nearest to successes."""
    gaps = (world.clipped(data.latents, act(data.latents)) - data.residuals).square()
    gaps = data.mean_by_episode(gaps).mean(dim=1)
    among, datasets = data.within_reach[data.first_rows], data.datasets[data.first_rows]
    if task is not None:
        among = among & (data.tasks[data.first_rows] == task)
    groups = [among & (datasets == number) for number in datasets.unique()]
    groups = [group for group in groups if group.sum() >= FEWEST_EPISODES] or [among]
    if world.config.limits:
        # A base repeats its own demonstrations, so they seem to be rollouts of it that never fail.
        groups = [group for group in groups if not data.outcomes[group, 0].all()] or groups
    return min(groups, key=lambda group: float(gaps[group].mean())).nonzero()[:, 0]


def _log_odds(world: LatentWorld, data: Transitions, first: Tensor, act: Act) -> Tensor:
    """[E] in whole episodes from these rows, each imagined by the member that never saw it."""
    rollout = world.imagine(data.latents[first].expand(FOLDS, -1, -1), act, world.config.horizon)
    chances = rollout.returns(torch.zeros_like(rollout.events[0]), discount=1.0)
    return held_out(chances, data.folds[first]).mean(dim=0).logit(SUREST)


def _replay(data: Transitions, first: Tensor) -> Act:
    """The recorded residuals, and none once an episode has ended."""
    steps = count()

    def act(latents: Tensor) -> Tensor:
        step = next(steps)
        recorded = data.residuals[(first + step).clamp(max=len(data) - 1)]
        return (recorded * (step <= data.remaining[first, None])).expand(FOLDS, -1, -1)

    return act
