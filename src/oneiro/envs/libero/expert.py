"""A scripted expert for LIBERO's spatial and object tasks. It reads the objects' true places."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

Sensors = Mapping[str, np.ndarray]

OPEN, CLOSED = -1.0, 1.0
GAIN = 12.0
HAND = "robot0_eef_pos"


class Leg(NamedTuple):
    """It ends once the hand is within `tolerance` metres of its goal, or after `patience` steps."""

    goal: Callable[[Sensors], np.ndarray]
    grip: float
    tolerance: float
    patience: int


class Expert:
    def __init__(self, legs: Sequence[Leg]) -> None:
        self._legs, self._steps = list(legs), 0

    def action(self, sensors: Sensors) -> np.ndarray:
        move = np.clip(GAIN * self._miss(sensors), -1, 1)
        return np.array([*move, 0, 0, 0, self._legs[0].grip], np.float32)

    def follow(self, sensors: Sensors) -> None:
        """After every step, whoever chose its action."""
        leg, self._steps = self._legs[0], self._steps + 1
        arrived = np.linalg.norm(self._miss(sensors)) < leg.tolerance
        if len(self._legs) > 1 and (arrived or self._steps >= leg.patience):
            self._legs, self._steps = self._legs[1:], 0

    def _miss(self, sensors: Sensors) -> np.ndarray:
        return np.asarray(self._legs[0].goal(sensors) - sensors[HAND])


def expert_for(goals: Sequence[Sequence[str]], first: Sensors) -> Expert | None:
    """None unless the one goal is to put an object on another, or into it."""
    if len(goals) != 1 or goals[0][0] not in ("on", "in"):
        return None
    load, target = (f"{name.removesuffix('_contain_region')}_pos" for name in goals[0][1:])
    if load not in first or target not in first:
        return None
    start, end = first[load], first[target]
    if "bowl" in load:  # It is wider than the fingers open, so they take its rim.
        grip = start + np.array([0, 0.045, 0.022])
        hover, travel, release = grip[2] + 0.08, max(start[2], end[2]) + 0.14, end[2] + 0.042
    else:
        grip = start + np.array([0, 0, 0.02 if start[2] > 0.03 else 0])
        hover, travel, release = 0.20, 0.27, 0.17

    def over_start(height: float) -> Callable[[Sensors], np.ndarray]:
        return lambda _: np.array([*grip[:2], height])

    def over_target(height: float) -> Callable[[Sensors], np.ndarray]:
        """It is the load that must be centred there, and not the hand."""
        return lambda now: np.array([*(now[HAND] + now[target] - now[load])[:2], height])

    return Expert(
        [
            Leg(over_start(hover), OPEN, 0.01, 50),
            Leg(over_start(grip[2]), OPEN, 0.008, 30),
            Leg(over_start(grip[2]), CLOSED, 0, 10),
            Leg(over_start(travel), CLOSED, 0.02, 30),
            Leg(over_target(travel), CLOSED, 0.01, 50),
            Leg(over_target(release), CLOSED, 0.008, 25),
            Leg(lambda now: now[HAND], OPEN, 0, 10),
            Leg(lambda now: np.array([*now[HAND][:2], travel]), OPEN, 0, 0),
        ]
    )
