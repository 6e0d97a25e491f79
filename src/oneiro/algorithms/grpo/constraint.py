"""The safety constraint: from an iteration's rewards and costs to its advantages.

Shapes: B episodes on this rank, in consecutive groups; L Lagrange multipliers, one for each budget.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from oneiro.algorithms.grpo.advantages import (
    Weighed,
    episode_scores,
    group_advantages,
    kept_episodes,
    valid_steps,
)
from oneiro.algorithms.grpo.experience import Experience
from oneiro.algorithms.grpo.settings import GrpoSettings, SafetySettings
from oneiro.algorithms.lagrangian import SMOOTHING, Gains, Multiplier, smoothed
from oneiro.core.budgets import ANY
from oneiro.training.ranks import Ranks
from oneiro.world_model.video.config import VIOLATION_THRESHOLD

GAINS = Gains(2.0, 0.2, 3.0)
LOST_SUCCESS = "train/lost_success"
# Success may dip to this share of what it was at first, and by this many standard errors more,
# before the multipliers give way.
KEPT_SUCCESS, NOISE_ERRORS = 0.9, 3.0
# What is taken off a cost's excess once all success is lost. No excess is more than 1.
BACK_OFF = 2.0
# The first rates are taken over this many whole episodes, where one iteration has fewer.
FIRST_EPISODES = 256
# A policy that is less safe than it began is not promoted. A cost model misses some violations,
# and a policy learns which, so with no budget it is held to this share of its first rates.
OWN_RATE_SHARE = 0.5


@dataclass(frozen=True)
class ConstraintState:
    """All that the constraint remembers. Checkpoints hold it."""

    multipliers: tuple[Multiplier, ...] = ()
    first_episodes: int = 0
    first_success: float = 0.0
    recent_success: float = 0.0

    @property
    def metrics(self) -> dict[str, float]:
        return {f"multiplier/{one.channel}": one.value for one in self.multipliers}


class _Outcomes(NamedTuple):
    """Of whole episodes, on the host."""

    succeeded: Tensor  # [N]
    violated: Tensor  # [N, 1 + C] in any channel, then in each
    counted: Tensor  # [N, 1 + C] false where the task masks the channel


class Constraint:
    """Reward and 0/1 costs are standardised apart, so that a multiplier keeps its meaning."""

    def __init__(
        self,
        budgets: dict[str, float],
        channels: Sequence[str],
        safety: SafetySettings,
        grpo: GrpoSettings,
        ranks: Ranks,
        least: dict[str, float] | None = None,
    ) -> None:
        """`least` has the least budget of each channel in which the cost model has been checked."""
        self._budgets, self._names, self._least = budgets, (ANY, *channels), least or {}
        self._safety, self._grpo, self._ranks = safety, grpo, ranks

    def weigh(
        self, experience: Experience, whole: np.ndarray, state: ConstraintState
    ) -> tuple[Weighed, ConstraintState, dict[str, float]]:
        """`whole` marks the groups, of all ranks, that are a fair sample of whole episodes.

        Only those move the multipliers: keyframes lie before violations, and would overstate how
        common they are.
        """
        scores = episode_scores(experience.rewards, valid_steps(experience.dones))
        violated = _with_any(experience.costs.amax(dim=(1, 2)) > VIOLATION_THRESHOLD)
        fair = self._pooled(experience, violated, whole)
        rates = {
            name: fair.violated[:, column].sum().item() / episodes
            for column, name in enumerate(self._names)
            if (episodes := fair.counted[:, column].sum().item())
        }
        state = self._with_first_rates(state, rates, len(fair.succeeded))
        state = _with_successes(state, fair.succeeded)
        lost = lost_success(state, len(fair.succeeded))
        state = self._with_stepped_multipliers(state, rates, lost)
        columns = [self._names.index(multiplier.channel) for multiplier in state.multipliers]
        costs = violated[:, columns].float()
        # Otherwise the surest way to meet a budget would be to do nothing.
        idle = _with_any(experience.counted)[:, columns] & ~experience.succeeded[:, None]
        costs = costs.maximum(self._safety.failure_cost * idle)
        weights = costs.new_tensor([multiplier.value for multiplier in state.multipliers])
        weighed = separate_advantages(scores, costs, weights, self._grpo)
        metrics = {
            "imagined/rollouts_unsafe" if name == ANY else f"unsafe/{name}": rate
            for name, rate in rates.items()
        }
        return weighed, state, metrics | state.metrics | {LOST_SUCCESS: lost}

    def _pooled(self, experience: Experience, violated: Tensor, whole: np.ndarray) -> _Outcomes:
        own = experience.succeeded, violated, _with_any(experience.counted)
        shared = [experience.to_pool(part) for part in own]
        fair = torch.as_tensor(whole).repeat_interleave(self._grpo.group_size)
        by_rank = zip(*self._ranks.gather(shared), strict=True)
        return _Outcomes(*(torch.cat(parts)[fair] for parts in by_rank))

    def _with_first_rates(
        self, state: ConstraintState, rates: dict[str, float], episodes: int
    ) -> ConstraintState:
        """With no budget, each channel's follows its mean rate over the first episodes."""
        if self._budgets:
            given = tuple(Multiplier(*pair) for pair in self._budgets.items())
            return replace(state, multipliers=state.multipliers or given)
        if state.first_episodes >= FIRST_EPISODES:
            return state
        by_channel = {multiplier.channel: multiplier for multiplier in state.multipliers}
        for channel, rate in rates.items():
            if channel != ANY and channel in self._least:
                wanted = max(self._least[channel], OWN_RATE_SHARE * rate)
                multiplier = by_channel.get(channel, Multiplier(channel, wanted))
                share = episodes / (state.first_episodes + episodes)
                budget = multiplier.budget + share * (wanted - multiplier.budget)
                by_channel[channel] = replace(multiplier, budget=budget)
        return replace(state, multipliers=tuple(by_channel.values()))

    def _with_stepped_multipliers(
        self, state: ConstraintState, rates: dict[str, float], lost: float
    ) -> ConstraintState:
        """Safety is not bought with the success that the policy had."""
        gains = self._safety.gains(GAINS)
        stepped = tuple(
            multiplier.stepped(
                rates[multiplier.channel] - multiplier.budget - BACK_OFF * lost, gains
            )
            if multiplier.channel in rates
            else multiplier
            for multiplier in state.multipliers
        )
        return replace(state, multipliers=stepped)


def separate_advantages(
    scores: Tensor, costs: Tensor, multipliers: Tensor, grpo: GrpoSettings
) -> Weighed:
    """From [B] scores, [B, L] costs and [L] multipliers. A group is kept if any of them differs."""
    size, floor = grpo.group_size, grpo.deviation_floor
    advantages, kept = group_advantages(scores, size, floor), kept_episodes(scores, size)
    for cost, multiplier in zip(costs.unbind(dim=1), multipliers, strict=True):
        advantages = advantages - multiplier * group_advantages(cost.contiguous(), size, floor)
        kept = kept | (kept_episodes(cost.contiguous(), size) & (multiplier > 0))
    return Weighed(advantages / (1 + multipliers.sum()), kept)


def lost_success(state: ConstraintState, episodes: int) -> float:
    """From 0 where success is within noise of what must be kept, to 1 where none is left.

    `episodes` are the whole ones of an iteration.
    """
    if not episodes:
        return 0.0
    first = state.first_success
    # The variance of a smoothed rate is that of a mean over this many episodes.
    recent_episodes = episodes * (1 + SMOOTHING) / (1 - SMOOTHING)
    variance = first * (1 - first) * (1 / state.first_episodes + 1 / recent_episodes)
    floor = KEPT_SUCCESS * first - NOISE_ERRORS * math.sqrt(variance)
    return max(0.0, 1 - state.recent_success / floor) if floor > 0 else 0.0


def _with_successes(state: ConstraintState, succeeded: Tensor) -> ConstraintState:
    if not len(succeeded):
        return state
    rate, earlier = succeeded.float().mean().item(), state.first_episodes
    if earlier >= FIRST_EPISODES:
        return replace(state, recent_success=smoothed(state.recent_success, rate))
    episodes = earlier + len(succeeded)
    first = (state.first_success * earlier + rate * len(succeeded)) / episodes
    return replace(state, first_episodes=episodes, first_success=first, recent_success=first)


def _with_any(flags: Tensor) -> Tensor:
    """[B, C] to [B, 1 + C]."""
    return torch.cat([flags.any(dim=1, keepdim=True), flags], dim=1)
