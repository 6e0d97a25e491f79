"""Refusing episodes whose numbers are in different units, which would be learned as one robot's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.core.units import DATASET_REMEDY, MISMATCH, SUSPECT_RATIO, TURN, Extent, beyond_radians
from oneiro.data.faults import name_episodes


@dataclass(frozen=True)
class Ranges:
    """[N, D] the least and the greatest value of each number, in each of N episodes."""

    low: np.ndarray
    high: np.ndarray

    @classmethod
    def of(cls, extremes: Sequence[tuple[np.ndarray, np.ndarray]]) -> Ranges:
        """From each episode's least and greatest [D] values."""
        low, high = zip(*extremes, strict=True)
        return cls(np.array(low, float), np.array(high, float))

    @property
    def reach(self) -> np.ndarray:
        """[N, D]"""
        return np.asarray(np.maximum(-self.low, self.high))

    def among(self, episodes: np.ndarray) -> Ranges:
        return Ranges(self.low[episodes], self.high[episodes])

    def extent(self, owner: object) -> Extent:
        return Extent(owner, self.low.min(axis=0), self.high.max(axis=0))


def require_one_unit(root: Path, names: Sequence[str], actions: Ranges, states: Ranges) -> None:
    """Within one dataset the state must show it too, since an episode may just have been idle."""
    if not states.low.size:
        return
    large_numbers = (actions.reach > TURN).sum(axis=1)
    # An episode in radians may still have a few large numbers, such as grippers of 0 to 100.
    for allowed in np.unique(large_numbers)[:-1]:
        small = large_numbers <= allowed
        in_actions, in_states = _grown(actions, small), _grown(states, small)
        radians = actions.reach[small].max(axis=0) <= TURN
        if (
            in_actions.any()
            and in_states.any()
            and _lie_apart(actions.reach[:, radians], small)
            and _lie_apart(states.reach[:, in_states], small)
        ):
            number = int(np.argmax(in_actions))
            sides = [
                actions.among(side).extent(name_episodes(np.flatnonzero(side).tolist()))
                for side in (small, ~small)
            ]
            spans = ", and ".join(side.span(number) for side in sides)
            raise OneiroError(
                f"{root}: '{names[number]}' runs {spans}. {MISMATCH} {DATASET_REMEDY}"
            )


def _grown(ranges: Ranges, small: np.ndarray) -> np.ndarray:
    """[D] the numbers that could be radians only in the `small` episodes."""
    return beyond_radians(ranges.reach[small].max(axis=0), ranges.reach[~small].max(axis=0))


def _lie_apart(reach: np.ndarray, small: np.ndarray) -> bool:
    """Whether each of the other episodes goes much further than all the `small` ones."""
    sizes = reach.max(axis=1)
    return bool(sizes[~small].min() >= SUSPECT_RATIO * sizes[small].max())
