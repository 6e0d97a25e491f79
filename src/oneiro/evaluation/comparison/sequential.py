"""When a schedule's trials may stop, and how often that rule finds a gain."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from oneiro.evaluation.comparison.schedule import Schedule

# With fewer scenes, the checks of each task and of safety would have nothing to go on.
FEWEST_SCENES = 12
FEWEST_PER_TASK = 5
# A policy that is this many scenes behind in a task or in safety does not win early.
WORRYING_DEFICIT = 2
# States less likely than this are dropped from the dynamic programme.
NEGLIGIBLE = 1e-12


def may_stop(
    schedule: Schedule,
    baseline: Sequence[bool],
    new: Sequence[bool],
    unsafe: tuple[Sequence[bool], Sequence[bool]] | None = None,
) -> bool:
    """Whether these successes, in the order of the scenes, are enough for the verdict.

    `unsafe` says which of the baseline's episodes had a violation, and which of the new policy's.
    Every recorded scene counts, so going on past a stopping point can open the question again.
    """
    played = min(len(baseline), len(new))
    if played >= schedule.scenes:
        return True
    if len(baseline) != len(new) or played not in stopping_points(schedule):
        return False
    test, changes = schedule.test, np.array(new, int) - np.array(baseline, int)
    if not test.shows_gain(changes, schedule.level):
        return bool(changes.sum() <= test.futile_lead(played))
    deficits = list(-changes.reshape(-1, len(schedule.tasks) or 1).sum(axis=0))
    if unsafe:
        deficits.append(sum(unsafe[1]) - sum(unsafe[0]))
    return bool(max(deficits) < WORRYING_DEFICIT)


def stopping_points(schedule: Schedule) -> range:
    """The numbers of scenes after which it may end early. Every task has then had its turn."""
    if not schedule.sequential:
        return range(0)
    tasks = len(schedule.tasks) or 1
    turns = max(FEWEST_PER_TASK, math.ceil(FEWEST_SCENES / tasks))
    return range(turns * tasks, schedule.scenes, tasks)


def operating_characteristics(schedule: Schedule, win: float, loss: float) -> tuple[float, float]:
    """The chance of a gain with p < `schedule.level`, and the mean number of scenes played."""
    power, mean_scenes = 0.0, 0.0
    for ending in endings(schedule, win, loss):
        power += ending.chances[ending.better].sum()
        mean_scenes += ending.played * ending.chances.sum()
    return float(power), float(mean_scenes)


class Endings(NamedTuple):
    """The [K] ways in which trials can end after `played` scenes."""

    played: int
    wins: np.ndarray
    losses: np.ndarray
    chances: np.ndarray
    better: np.ndarray


def endings(schedule: Schedule, win: float, loss: float) -> Iterator[Endings]:
    """`win` and `loss` are one scene's chances.

    It is exact for trials that stop as soon as they may, leaving aside the wait for a task or for
    safety to catch up.
    """
    test, points = schedule.test, stopping_points(schedule)
    needed = test.leads_needed(schedule.level)
    # [wins, losses] of the trials that go on, counted from `least`.
    chances: np.ndarray = np.ones((1, 1))
    least = np.zeros(2, int)
    for played in range(1, schedule.scenes + 1):
        before, chances = chances, np.zeros(np.add(chances.shape, 1))
        chances[:-1, :-1] = before * max(0.0, 1 - win - loss)
        chances[1:, :-1] += before * win
        chances[:-1, 1:] += before * loss
        if played in points or played == schedule.scenes:
            wins, losses = least[:, None, None] + np.indices(chances.shape)
            better = wins - losses >= needed.take(wins + losses, mode="clip")
            ends = better | (wins - losses <= test.futile_lead(played)) | (played == test.scenes)
            ends &= chances > 0
            yield Endings(played, wins[ends], losses[ends], chances[ends], better[ends])
            chances[ends] = 0
        rows, columns = (np.flatnonzero(chances.max(axis=axis) > NEGLIGIBLE) for axis in (1, 0))
        if not len(rows):
            break
        chances = chances[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        least += rows[0], columns[0]
