"""Telling absolute targets from deltas, in a dataset that does not say what its actions are."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from oneiro.core.spec import ActionSpec, Kind
from oneiro.episodes.episode import Episode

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


@dataclass(frozen=True)
class Recognition:
    action: ActionSpec
    """It stays `assumed`, so whatever states its kinds overrules it."""
    in_doubt: bool = False
    """The actions may well be targets, but nothing shows it."""


@dataclass(frozen=True)
class _Motion:
    """[N, D] actions, with the [N, S] state at each and a little later."""

    actions: np.ndarray
    before: np.ndarray
    after: np.ndarray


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
    found = [
        _kind_by_name(name)
        or _kind_by_state(motion, number, name, state)
        or _kind_by_range(deltas.low[number], deltas.high[number])
        for number, name in enumerate(deltas.names)
    ]
    targets = found.count("absolute")
    # In an arm of targets, a joint that shows nothing, as one that hardly moved, is a target too.
    is_arm = targets > min(deltas.size / 2, GRIPPERS)
    otherwise: Kind = "absolute" if is_arm and targets > found.count("delta") else "delta"
    action = replace(deltas, kinds=tuple(kind or otherwise for kind in found), rests_at_pose=is_arm)
    usual = np.median([episode.actions[0] for episode in episodes], axis=0)
    action = replace(action, rest=tuple(np.where(action.is_absolute, usual, 0).tolist()))
    reach = np.maximum(np.abs(deltas.low), np.abs(deltas.high))
    paths = [kind is None for kind in found] & (reach > 1) & _is_smooth(episodes)
    return Recognition(action, otherwise == "delta" and int(paths.sum()) >= deltas.size / 2)


def _kind_by_name(name: str) -> Kind | None:
    """LeRobot's robots and teleoperators name their numbers so."""
    folded = name.casefold()
    return "delta" if folded.endswith(".vel") or folded.startswith("delta_") else None


def _kind_by_state(motion: _Motion, number: int, name: str, state: Sequence[str]) -> Kind | None:
    """A delta alone says how the state changes. A target says so only together with the state."""
    folded = [own.casefold() for own in state]
    namesake = [folded.index(name.casefold())] if name.casefold() in folded else []
    action, as_target, as_delta = motion.actions[:, number], 1.0, 1.0
    if len(action) and np.ptp(action) > 0:
        for column in namesake or range(len(state)):
            before, after = motion.before[:, column], motion.after[:, column]
            tracks = np.mean((action - after) ** 2) < TRACKING_ERROR * action.var()
            if tracks and (namesake or column == number):
                return "absolute"
            by_action, by_state = (_unexplained(after - before, one) for one in (action, before))
            by_both = _unexplained(after - before, action, before)
            if by_both < EXPLAINED * min(by_action, by_state):
                as_target = min(as_target, by_both)
            else:
                as_delta = min(as_delta, by_action)
    # A delta that drives a position also looks like the target of a velocity, so it comes first.
    if as_delta < max(WELL_EXPLAINED, min(as_target, EXPLAINED)):
        return "delta"
    if as_target < EXPLAINED:
        return "absolute"
    return "absolute" if name.casefold().endswith(".pos") else None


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
