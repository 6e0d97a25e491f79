"""From rewards to advantages. B episodes lie in consecutive groups that share a start."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from oneiro.core.errors import OneiroError


class Weighed(NamedTuple):
    advantages: Tensor  # [B]
    kept: Tensor  # [B] true in the groups to learn from


def valid_steps(dones: Tensor) -> Tensor:
    """[B, T, K] true up to and including each episode's first done step."""
    flat = dones.flatten(1).long()
    return (flat.cumsum(dim=1) - flat == 0).view(dones.shape)


def episode_scores(rewards: Tensor, valid: Tensor, whole_chunks: bool = False) -> Tensor:
    """[B] undiscounted returns. With `whole_chunks`, a chunk counts if any of its steps does."""
    counted = valid.any(dim=2, keepdim=True) if whole_chunks else valid
    return torch.where(counted, rewards, 0).sum(dim=(1, 2))


def group_advantages(scores: Tensor, group_size: int, deviation_floor: float = 0.0) -> Tensor:
    """[B] scores standardised within their group. The floor keeps near-ties small."""
    if group_size < 2:
        raise OneiroError("group_size must be at least 2: GRPO compares rollouts from one start.")
    groups = scores.view(-1, group_size)
    deviation = (groups.std(dim=1, keepdim=True) + 1e-6).clamp(min=deviation_floor)
    return ((groups - groups.mean(dim=1, keepdim=True)) / deviation).flatten()


def kept_episodes(
    scores: Tensor, group_size: int, mean_bounds: tuple[float, ...] | None = None
) -> Tensor:
    """[B] true in groups whose scores differ or, given bounds, whose mean lies within them."""
    groups = scores.view(-1, group_size)
    if mean_bounds is None:
        kept = groups.amax(dim=1) > groups.amin(dim=1)
    else:
        means = groups.mean(dim=1)
        kept = (means >= mean_bounds[0]) & (means <= mean_bounds[1])
    return kept.repeat_interleave(group_size)
