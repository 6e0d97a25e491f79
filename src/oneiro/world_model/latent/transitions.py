"""Recorded episodes as a latent world model sees them: one row for each call of the policy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property

import torch
from torch import Tensor

FOLDS = 5
# An episode is another policy's, as a demonstration is, if more than this share of its chunks
# depart from the proposal by more than the bound and its exploration allow.
REACH, MOST_BEYOND_REACH = 1.75, 0.2


@dataclass(frozen=True)
class Transitions:
    """An episode's rows follow one another, and end with the chunk in which it first succeeds."""

    latents: Tensor
    """[N, Z]"""
    residuals: Tensor
    """[N, D] the chunk that ran less the proposed one, averaged, in units of the bound"""
    events: Tensor
    """[N, E] 1 where the chunk brought success, and then where it brought each kind of violation"""
    labelled: Tensor
    """[N, E] false where the episode's dataset does not record that event"""
    remaining: Tensor
    """[N] rows of the same episode that come after this one"""
    folds: Tensor
    """[N] the ensemble's member that never learns from this row's episode"""
    tasks: Tensor
    """[N] the instruction's place among those of the world model, or -1"""
    datasets: Tensor
    """[N] the place of the episode's dataset among those that were given"""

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
        return self.mean_by_episode(self.events) > 0

    @cached_property
    def reachable(self) -> Tensor:
        """[N] whether a residual could have played the row's episode, with all its events known."""
        beyond = (self.residuals.abs() > REACH).any(dim=1, keepdim=True).float()
        reached = self.mean_by_episode(beyond)[self.episodes, 0] <= MOST_BEYOND_REACH
        return reached & self.labelled.all(dim=1)

    @cached_property
    def within_reach(self) -> Tensor:
        """[N] the reachable rows, or all if there is none, so that a critic can be fitted."""
        return self.reachable | ~self.reachable.any()

    def of_episodes(self, kept: Tensor) -> Transitions:
        """`kept` has a flag for each episode."""
        rows = kept.to(self.folds.device)[self.episodes]
        return Transitions(*(getattr(self, field.name)[rows] for field in fields(self)))

    def mean_by_episode(self, values: Tensor) -> Tensor:
        """[N, X] to [episodes, X]"""
        return torch.segment_reduce(values, "mean", lengths=self.last_rows - self.first_rows + 1)

    def returns(self, discount: float) -> Tensor:
        """[N, E] the discounted reward for each event's next occurrence, or 0 if there is none."""
        returns = self.events.clone()
        for steps in range(1, int(self.remaining.max()) + 1):
            rows = (self.remaining == steps).nonzero()[:, 0]
            returns[rows] = torch.maximum(self.events[rows], discount * returns[rows + 1])
        return returns


def joined(parts: Sequence[Transitions]) -> Transitions:
    names = [field.name for field in fields(Transitions)]
    return Transitions(*(torch.cat([getattr(part, name) for part in parts]) for name in names))


class FoldSampler:
    """Draws rows for each member, never from that member's own fold."""

    def __init__(self, transitions: Transitions, among: Tensor | None = None) -> None:
        members = torch.arange(FOLDS, device=transitions.folds.device)
        allowed = transitions.folds != members[:, None]  # [M, N]
        if among is not None:
            allowed &= among
        self._rows = allowed.byte().argsort(dim=1, descending=True, stable=True)
        self._counts = allowed.sum(dim=1, keepdim=True)

    def __call__(self, batch: int) -> Tensor:
        """[M, batch]"""
        draws = torch.randint(2**31, (FOLDS, batch), device=self._rows.device)
        return self._rows.gather(1, draws % self._counts.clamp(min=1))


def held_out(values: Tensor, folds: Tensor) -> Tensor:
    """Of every member's [M, B, X] answers, the [B, X] of the member that never saw each row."""
    return values[folds, torch.arange(len(folds), device=folds.device)]
