"""From rewards to advantages.

B episodes lie in consecutive groups that share an initial state.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor


class Weighed(NamedTuple):
    advantages: Tensor  # [B]
    kept: Tensor  # [B] true in the groups to learn from


def valid_steps(dones: Tensor) -> Tensor:
    """[B, T, K] true up to and including each episode's first done step."""
    flat = dones.flatten(1).long()
    return (flat.cumsum(dim=1) - flat == 0).view(dones.shape)


def episode_scores(rewards: Tensor, valid: Tensor) -> Tensor:
    """[B] undiscounted returns."""
    return torch.where(valid, rewards, 0).sum(dim=(1, 2))


def group_advantages(scores: Tensor, group_size: int, deviation_floor: float = 0.0) -> Tensor:
    """[B] scores standardised within their group. The floor keeps near-ties small."""
    groups = scores.view(-1, group_size)
    std = (groups.std(dim=1, keepdim=True) + 1e-6).clamp(min=deviation_floor)
    return ((groups - groups.mean(dim=1, keepdim=True)) / std).flatten()


def kept_episodes(scores: Tensor, group_size: int) -> Tensor:
    """[B] true in groups whose scores differ."""
    groups = scores.view(-1, group_size)
    return (groups.amax(dim=1) > groups.amin(dim=1)).repeat_interleave(group_size)
