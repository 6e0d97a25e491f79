"""Whether a checkpoint's conventions are known, and whether its statistics suit a robot."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.core.spec import ActionSpec, Spec

# In halves of the robot's range. Some envs declare too small a one, and degrees are 57 radians.
FARTHEST_REACH = 10
# Of the union of two ranges, the share that both cover if they are of the same quantity.
SAME_RANGE = 0.7
# A joint that sags stays this near its target: in halves of the robot's range, and as a share of
# the widest range in the state.
SAG_OF_ROBOT, SAG_OF_STATE = 0.02, 0.1


@dataclass(frozen=True)
class Conventions:
    """What a checkpoint's files say of the robot that it was trained on, and what they do not."""

    actions: np.ndarray | None = None
    """[2, D] the low and high end of what it gives, before any state is added."""
    state: np.ndarray | None = None
    """[2, S] likewise."""
    relative: np.ndarray | None = None
    """[D] the numbers that the user says are offsets from the state."""
    is_libero: bool = False
    may_be_relative: bool = False
    """Neither its files nor the user say whether the actions are such offsets."""
    unstated: tuple[str, ...] = ()
    """The flags that must be given whatever the robot, each with its meaning."""
    adds_state: bool = False
    """Its own files make the actions such offsets, so their range shows nothing of the robot."""


def targets_of(action: ActionSpec) -> np.ndarray:
    """[D] flags for the absolute targets of an arm. One among deltas is a gripper."""
    named = np.array(["grip" in name.casefold() for name in action.names])
    is_arm = action.rests_at_pose or action.is_absolute.mean() > 0.5
    return np.asarray(action.is_absolute & ~named & is_arm)


def questions(known: Conventions, robot: Spec | None) -> list[str]:
    """The flags without which the policy cannot be run on that robot."""
    takes_targets = robot is not None and targets_of(robot.action).any()
    is_unknown = (robot is None or robot.action.assumed) and not known.is_libero
    if not known.may_be_relative or not (takes_targets or is_unknown) or _are_poses(known).all():
        return list(known.unstated)
    assert known.actions is not None
    likely = " ".join(map(str, _could_be_offsets(known, robot) & ~_are_poses(known)))
    relative = (
        "--vla.relative, for whether each number is an offset from the state, as with openpi's "
        f"DeltaActions (if it was trained with any, its statistics suggest {likely}; otherwise "
        "give False)"
    )
    return [*known.unstated, relative]


def require_plausible(known: Conventions, robot: Spec, policy: object) -> None:
    """Refuses statistics that cannot be of this robot's actions."""
    if known.actions is None:
        return
    for numbers, fault, remedy in _contradictions(known, known.actions, robot):
        if numbers.any():
            first = int(numbers.argmax())
            raise OneiroError(
                f"The statistics of {policy} contradict the robot: its "
                f"{robot.action.names[first]} spans {_span(known.actions, first)}, {fault}. "
                f"{remedy} Or give those of this robot with --vla.statistics."
            )


def require_familiar(known: Conventions, state: np.ndarray, policy: object) -> None:
    """Refuses [B, S] first states if all lie far outside what training saw, as other units do."""
    if known.state is None or known.state.shape[1] != state.shape[1]:
        return
    low, high = known.state
    varied = high - low > 1e-5
    rows = [_most(np.maximum(low - row, row - high) > high - low, varied) for row in state]
    if all(far.any() for far in rows):
        first = int(rows[0].argmax())
        raise OneiroError(
            f"The statistics of {policy} contradict the robot: {rows[0].sum()} numbers of its "
            f"state are far from those of training. Number {first} is {state[0, first]:.3g}, where "
            f"training saw {_span(known.state, first)}. No action was sent. Check the units and "
            "the order of the state, the robot's pose, and --vla.statistics."
        )


def _contradictions(
    known: Conventions, ends: np.ndarray, robot: Spec
) -> list[tuple[np.ndarray, str, str]]:
    """Each is [D] flags for the numbers that show it, what is wrong, and what to do."""
    action, (low, high) = robot.action, ends
    nothing = np.zeros(action.size, bool)
    offsets = nothing if known.relative is None else known.relative
    direct = ~offsets & (not known.adds_state)
    targets, deltas = targets_of(action) & direct, ~action.is_absolute & (not action.assumed)
    reach = np.abs(ends - action.center).max(axis=0) / action.scale
    moves_one_way = np.maximum(low, -high) > 0
    like_offsets = _could_be_offsets(known, robot) & _misses_state(known, robot)
    paired = np.array([place is not None for place in action.measured_by(robot.state)])
    return [
        (
            targets & known.is_libero,
            "as LIBERO's deltas do, and the robot takes absolute targets",
            "Give a policy that was trained on this robot.",
        ),
        (
            _most(like_offsets, targets) | (like_offsets & targets & paired),
            "as an offset would, and the robot takes targets where its state lies",
            "If a pi0.5 was trained on offsets from the state, say which with --vla.relative.",
        ),
        (
            offsets & (np.maximum(low, -high) > np.maximum((high - low) / 4, _sag(known, robot))),
            "which an offset from the state would not",
            "Give False for it in --vla.relative.",
        ),
        (
            _most(moves_one_way, deltas & direct),
            "as a target would, and the robot takes deltas",
            "If the robot takes absolute targets, declare that.",
        ),
        (
            _most(reach > FARTHEST_REACH, direct),
            "far beyond what the robot takes",
            "Check that both use the same units.",
        ),
    ]


def _most(flags: np.ndarray, among: np.ndarray) -> np.ndarray:
    """The flags that are set `among` those, if over half are. One odd number proves nothing."""
    chosen = flags & among
    return np.asarray(chosen & (2 * chosen.sum() > among.sum()))


def _could_be_offsets(known: Conventions, robot: Spec | None) -> np.ndarray:
    """[D] flags for the ranges that are centred on 0, or that stay very near it."""
    ends = known.actions
    assert ends is not None
    centred = np.abs(ends.mean(axis=0)) < (ends[1] - ends[0]) / 4
    return np.asarray(centred | (np.abs(ends).max(axis=0) <= _sag(known, robot)))


def _sag(known: Conventions, robot: Spec | None) -> np.ndarray:
    """[D] how far to one side of 0 the offsets of a joint may lie, as under gravity."""
    assert known.actions is not None
    size, limits = known.actions.shape[1], []
    if robot and robot.action.size == size:
        limits.append(SAG_OF_ROBOT * robot.action.scale)
    if known.state is not None:
        limits.append(np.full(size, SAG_OF_STATE * np.ptp(known.state[:, :size], axis=0).max()))
    return np.asarray(np.min(limits, axis=0)) if limits else np.zeros(size)


def _are_poses(known: Conventions) -> np.ndarray:
    """[D] flags for the numbers whose range is that of the state in the same place."""
    assert known.actions is not None
    size = known.actions.shape[1]
    if known.state is None or known.state.shape[1] < size:
        return np.zeros(size, bool)
    lows, highs = np.stack([known.actions, known.state[:, :size]], axis=1)
    shared, union = highs.min(axis=0) - lows.max(axis=0), highs.max(axis=0) - lows.min(axis=0)
    return np.asarray(shared >= SAME_RANGE * union)


def _misses_state(known: Conventions, robot: Spec) -> np.ndarray:
    """[D] flags for ranges that do not meet their state's, which goes by name or else by place."""
    assert known.actions is not None
    misses = np.zeros(robot.action.size, bool)
    for number, named in enumerate(robot.action.measured_by(robot.state)):
        place = number if named is None else named
        if known.state is not None and place < known.state.shape[1]:
            (low, high), (least, most) = known.actions[:, number], known.state[:, place]
            misses[number] = high < least or most < low
    return misses


def _span(ends: np.ndarray, number: int) -> str:
    return f"{ends[0, number]:.3g} to {ends[1, number]:.3g}"
