"""Telling absolute targets from deltas, in a dataset that does not say what its actions are."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from oneiro.core.spec import ActionSpec, Kind
from oneiro.data.episode import Episode

# A robot takes about this long to follow an action.
LAG_SECONDS = 0.1
# A fit explains something if it leaves less than this share of the variance, or explains it well.
EXPLAINED, WELL_EXPLAINED = 0.5, 0.1
# A target leaves at most this share of its variance between itself and the state that follows it.
TRACKING_ERROR = 0.1
# The correlation between one action and the next, from which they could be a path.
SMOOTH = 0.9
# So many targets among deltas may be just grippers.
GRIPPERS = 2
VELOCITY_NAME = re.compile(r"(?<![a-z])(q|lin|ang)?(vel|speed)")

# A velocity command is a delta that the state follows. "either" is that or an absolute target.
Reading = Kind | Literal["velocity", "either"]


@dataclass(frozen=True)
class Recognition:
    action: ActionSpec
    """It stays `assumed`, so whatever states its kinds overrules it."""
    in_doubt: bool = False
    """The actions may well be targets, but nothing shows it."""
    may_be_velocities: bool = False
    """They are in doubt because the state fits both targets and velocity commands."""


@dataclass(frozen=True)
class _Motion:
    """[N, D] actions, with the [N, S] state at each and a little later."""

    actions: np.ndarray
    before: np.ndarray
    after: np.ndarray

    def tracks(self, number: int) -> np.ndarray:
        """[S] the numbers of the state that come to equal this action."""
        action = self.actions[:, number, None]
        return np.asarray(((action - self.after) ** 2).mean(axis=0) < TRACKING_ERROR * action.var())

    @cached_property
    def tracked(self) -> np.ndarray:
        """[S] those that rise and fall with any action, in whatever unit."""
        actions, after = (values - values.mean(axis=0) for values in (self.actions, self.after))
        sizes = np.outer((actions**2).sum(axis=0), (after**2).sum(axis=0))  # [D, S]
        shared = np.maximum(actions.T @ after, 0) ** 2
        return np.asarray((shared > (1 - TRACKING_ERROR) * sizes).any(axis=0))

    def as_velocity(self, column: int) -> tuple[float, int]:
        """The column whose change is most nearly in proportion to this one, after the share of
        that change which is left unexplained. One that follows a target of its own is none."""
        changes, ends = self.after - self.before, (self.before[:, column], self.after[:, column])
        speeds = np.stack([*ends, np.mean(ends, axis=0)])  # [3, N]
        sizes = np.outer((speeds**2).sum(axis=1), (changes**2).sum(axis=0))  # [3, S]
        explained = (np.maximum(speeds @ changes, 0) ** 2 / np.maximum(sizes, 1e-30)).max(axis=0)
        # A clock changes steadily, as any number far from 0 seems to explain.
        steady = changes.var(axis=0) <= WELL_EXPLAINED * (changes**2).mean(axis=0)
        explained[self.tracked | steady] = explained[column] = 0
        return 1 - float(explained.max()), int(explained.argmax())


def recognise_actions(
    deltas: ActionSpec, state: Sequence[str], episodes: Sequence[Episode], fps: float
) -> Recognition:
    """`deltas` holds the actions' names and ranges, and `state` names the state's numbers."""
    lag = max(1, round(fps * LAG_SECONDS))
    motion = _Motion(
        np.concatenate([episode.actions[:-lag] for episode in episodes], dtype=float),
        np.concatenate([episode.states[:-lag] for episode in episodes], dtype=float),
        np.concatenate([episode.states[lag:] for episode in episodes], dtype=float),
    )
    readings = [
        _kind_by_name(name) or _read_state(motion, number, name, state)
        for number, name in enumerate(deltas.names)
    ]
    kinds = [
        _kind_of(reading) or _kind_by_range(low, high)
        for reading, low, high in zip(readings, deltas.low, deltas.high, strict=True)
    ]
    targets = kinds.count("absolute")
    # In an arm of targets, a joint that shows nothing, as one that hardly moved, is a target too.
    is_arm = targets > min(deltas.size / 2, GRIPPERS)
    otherwise: Kind = "absolute" if is_arm and targets > kinds.count("delta") else "delta"
    action = replace(deltas, kinds=tuple(kind or otherwise for kind in kinds), rests_at_pose=is_arm)
    usual = np.median([episode.actions[0] for episode in episodes], axis=0)
    action = replace(action, rest=tuple(np.where(action.is_absolute, usual, 0).tolist()))
    reach = np.maximum(np.abs(deltas.low), np.abs(deltas.high))
    paths = [kind is None for kind in kinds] & (reach > 1) & _is_smooth(episodes)
    unexplained = otherwise == "delta" and int(paths.sum()) >= deltas.size / 2
    undecided = otherwise == "delta" and ("either", None) in zip(readings, kinds, strict=True)
    may_be_velocities = undecided or _may_hide_a_speed(deltas, readings)
    return Recognition(action, may_be_velocities or unexplained, may_be_velocities)


def _may_hide_a_speed(action: ActionSpec, readings: Sequence[Reading | None]) -> bool:
    """A base that turns has a forward speed which explains no one coordinate's change."""
    numbers = zip(readings, action.names, action.low, action.high, strict=True)
    return "velocity" in readings and any(
        reading == "absolute" and low < 0 < high and not re.search(r"grip|\.pos$", name.casefold())
        for reading, name, low, high in numbers
    )


def _kind_of(reading: Reading | None) -> Kind | None:
    if reading == "velocity":
        return "delta"
    return None if reading == "either" else reading


def _kind_by_name(name: str) -> Kind | None:
    """LeRobot's robots and teleoperators name their numbers so."""
    folded = name.casefold()
    return "delta" if folded.endswith(".vel") or folded.startswith("delta_") else None


def _read_state(motion: _Motion, number: int, name: str, state: Sequence[str]) -> Reading | None:
    """A delta alone says how the state changes. A target says so only together with the state."""
    folded = [own.casefold() for own in state]
    namesake = [folded.index(name.casefold())] if name.casefold() in folded else []
    action, as_delta = motion.actions[:, number], 1.0
    left: dict[Reading, float] = {"absolute": 1.0, "velocity": 1.0, "either": 1.0}
    if len(action) and np.ptp(action) > 0 and state:
        tracks = motion.tracks(number)
        for column in namesake or range(len(state)):
            before, after = motion.before[:, column], motion.after[:, column]
            by_action, by_state = (_unexplained(after - before, one) for one in (action, before))
            by_both = _unexplained(after - before, action, before)
            equals = tracks[column] and (namesake or column == number)
            if equals or by_both < EXPLAINED * min(by_action, by_state):
                reading = _read_follower(motion, number, column, folded[column])
                if equals and reading == "absolute":
                    return reading
                left[reading] = min(left[reading], by_both, TRACKING_ERROR if equals else 1)
            else:
                as_delta = min(as_delta, by_action)
    # A delta that drives a position also looks like the target of a velocity, so it comes first.
    if as_delta < max(WELL_EXPLAINED, min(*left.values(), EXPLAINED)):
        return "delta"
    if name.casefold().endswith(".pos"):
        return "absolute"
    if left["velocity"] < EXPLAINED:
        return "velocity" if left["velocity"] <= left["absolute"] else "either"
    if left["absolute"] < EXPLAINED:
        return "absolute"
    return "either" if left["either"] < EXPLAINED else None


def _read_follower(motion: _Motion, number: int, column: int, name: str) -> Reading:
    """What an action is, if this column of the state follows it."""
    left, position = motion.as_velocity(column)
    if left >= EXPLAINED:
        return "velocity" if VELOCITY_NAME.search(name) else "absolute"
    # A spring that pulls towards a target also sets a velocity, but by way of the position.
    change = motion.after[:, column] - motion.before[:, column]
    causes = motion.actions[:, number], motion.before[:, column]
    with_position = _unexplained(change, *causes, motion.before[:, position])
    is_spring = with_position < EXPLAINED * _unexplained(change, *causes)
    return "velocity" if left < WELL_EXPLAINED and not is_spring else "either"


def _kind_by_range(low: float, high: float) -> Kind | None:
    """Deltas hold still now and then, and the large ones go both ways."""
    one_sided = low >= 0 or high <= 0
    is_large = max(abs(low), abs(high)) > math.tau
    return "absolute" if low > 0 or high < 0 or (one_sided and is_large) else None


def _unexplained(values: np.ndarray, *causes: np.ndarray) -> float:
    """The share of the variance that a linear fit leaves, less what it gains by luck."""
    spare = len(values) - len(causes) - 1
    if spare < 8 or values.std() <= 1e-5 * np.abs(values).max():
        return 1.0
    inputs = np.stack([cause - cause.mean() for cause in causes], axis=1)
    centred = values - values.mean()
    error = centred - inputs @ np.linalg.lstsq(inputs, centred)[0]
    return max(float(error @ error / spare / values.var()), 1e-6)  # Below that lies rounding.


def _is_smooth(episodes: Sequence[Episode]) -> np.ndarray:
    """[D]"""
    actions = np.concatenate([episode.actions for episode in episodes], dtype=float)
    steps = np.concatenate([np.diff(e.actions.astype(float), axis=0) for e in episodes])
    return np.asarray((steps**2).sum(axis=0) < 2 * (1 - SMOOTH) * len(steps) * actions.var(axis=0))
