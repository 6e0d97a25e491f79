"""Recorded episodes as a latent world model sees them: one row for each call of the policy."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

FOLDS = 5


@dataclass(frozen=True)
class Transitions:
    """An episode's rows follow one another, and end with the chunk in which it first succeeds."""

    latents: Tensor
    """[N, Z]"""
    residuals: Tensor
    """[N, D] the chunk that ran less the proposed one, averaged, in units of the bound"""
    events: Tensor
    """[N, E] 1 where the chunk brought success, and then where it brought each kind of violation"""
    remaining: Tensor
    """[N] rows of the same episode that come after this one"""
    folds: Tensor
    """[N] the ensemble's member that never learns from this row's episode"""

    def __len__(self) -> int:
        return len(self.latents)

    @cached_property
    def last_rows(self) -> Tensor:
        return (self.remaining == 0).nonzero()[:, 0]

    @cached_property
    def first_rows(self) -> Tensor:
        return torch.cat([self.last_rows.new_zeros(1), self.last_rows[:-1] + 1])

    @cached_property
    def episodes(self) -> Tensor:
        """[N] each row's episode."""
        return torch.repeat_interleave(self.last_rows - self.first_rows + 1)

    @cached_property
    def outcomes(self) -> Tensor:
        """[episodes, E] whether each event happened at all."""
        return self.sum_by_episode(self.events) > 0

    def sum_by_episode(self, values: Tensor) -> Tensor:
        """[N, X] to [episodes, X]"""
        sums = values.new_zeros(len(self.last_rows), values.shape[1])
        return sums.index_add_(0, self.episodes, values)

    def returns(self, discount: float) -> Tensor:
        """[N, E] the discounted reward for each event's next occurrence, or 0 if there is none."""
        returns = self.events.clone()
        for steps in range(1, int(self.remaining.max()) + 1):
            rows = (self.remaining == steps).nonzero()[:, 0]
            returns[rows] = torch.maximum(self.events[rows], discount * returns[rows + 1])
        return returns


class FoldSampler:
    """Draws rows for each member, never from that member's own fold."""

    def __init__(self, transitions: Transitions, among: Tensor | None = None) -> None:
        members = torch.arange(FOLDS, device=transitions.folds.device)
        allowed = transitions.folds != members[:, None]  # [M, N]
        allowed &= True if among is None else among
        self._rows = allowed.byte().argsort(dim=1, descending=True, stable=True)
        self._counts = allowed.sum(dim=1, keepdim=True)

    def __call__(self, batch: int) -> Tensor:
        """[M, batch]"""
        draws = torch.randint(2**31, (FOLDS, batch), device=self._rows.device)
        return self._rows.gather(1, draws % self._counts.clamp(min=1))


def held_out(values: Tensor, folds: Tensor) -> Tensor:
    """Of every member's [M, B, X] answers, the [B, X] of the member that never saw each row."""
    return values[folds, torch.arange(len(folds), device=folds.device)]
