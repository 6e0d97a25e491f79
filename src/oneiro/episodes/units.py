"""Refusing episodes whose numbers are in different units, which would be learned as one robot's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.episodes.faults import name_episodes

# Degrees are 57 times radians. A joint may also move less in one recording than in the other.
SUSPECT_RATIO, SURE_RATIO = 12, 30
_REMEDY = (
    "They cannot be in one unit: think of degrees and radians, millimetres and metres, or scaled "
    "and raw numbers. Convert one side's columns, or leave it out."
)


@dataclass(frozen=True)
class Ranges:
    """[N, D] the least and the greatest value of each number, in each of N episodes."""

    low: np.ndarray
    high: np.ndarray

    @classmethod
    def of(cls, episodes: Sequence[np.ndarray]) -> Ranges:
        """From each episode's [T, D] values."""
        return cls(
            np.array([values.min(axis=0) for values in episodes], float),
            np.array([values.max(axis=0) for values in episodes], float),
        )

    @property
    def reach(self) -> np.ndarray:
        """[N, D]"""
        return np.asarray(np.maximum(-self.low, self.high))

    def among(self, episodes: np.ndarray) -> Ranges:
        return Ranges(self.low[episodes], self.high[episodes])

    def span(self, number: int) -> str:
        return f"{self.low[:, number].min():.3g} to {self.high[:, number].max():.3g}"


def require_same_units(
    names: Sequence[str], first: Ranges, owner: object, second: Ranges, other: object, least: int
) -> None:
    """At `least` so many numbers must be too large for radians, or most be far too large."""
    reaches = first.reach.max(axis=0), second.reach.max(axis=0)
    for small, large in (reaches, reaches[::-1]):
        moving = (small > 0) & (large > 0)
        far = moving & (large > SURE_RATIO * small)
        beyond = _beyond_radians(small, large)
        if beyond.sum() >= least or far.sum() > max(moving.sum() / 2, 1):
            number = int(np.argmax(large * (beyond | far)))
            raise OneiroError(
                f"'{names[number]}' runs from {first.span(number)} in {owner}, and from "
                f"{second.span(number)} in {other}. {_REMEDY}"
            )


def require_one_unit(root: Path, names: Sequence[str], actions: Ranges, states: Ranges) -> None:
    """Within one dataset the state must show it too, since an episode may just have been idle."""
    small = actions.reach.max(axis=1) <= math.tau
    if small.all() or not small.any() or not states.low.size:
        return
    for ranges in (states, actions):
        beyond = _beyond_radians(ranges.reach[small].max(axis=0), ranges.reach[~small].max(axis=0))
        sizes = ranges.reach.max(axis=1)
        if not beyond.any() or sizes[~small].min() < SUSPECT_RATIO * sizes[small].max():
            return
    number = int(np.argmax(beyond))
    sides = [
        f"from {actions.among(side).span(number)} in {name_episodes(np.flatnonzero(side).tolist())}"
        for side in (small, ~small)
    ]
    raise OneiroError(f"{root}: '{names[number]}' runs {', and '.join(sides)}. {_REMEDY}")


def _beyond_radians(small: np.ndarray, large: np.ndarray) -> np.ndarray:
    """[D] where all of `small` could be radians or metres, the numbers of `large` that cannot."""
    grown = (small > 0) & (large > math.tau) & (large > SUSPECT_RATIO * small)
    return np.asarray(grown & (small.max() <= math.tau))
