"""How far and how fast a policy may move a real robot. Its demonstrations decide that."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.core.residual import residual_bound
from oneiro.core.spec import FLOAT32_MAX, ActionSpec, Spec

# A residual may move a target as far as a brisk demonstrator moves it in this time.
BOUND_SECONDS = 0.15
# And at most this share of half its range, which demonstrations span less widely than a simulator.
MOST_TARGET_BOUND = 0.4
# Not the maximum, which a single glitch in a recording would decide.
BRISK, FASTEST = 0.99, 0.999


@dataclass(frozen=True)
class MotionLimits:
    """Every tuple has one entry for each number in an action, in the robot's units."""

    bound: tuple[float, ...]
    """The most that a residual, or exploration, adds to the base policy's action."""
    low: tuple[float, ...]
    high: tuple[float, ...]
    step: tuple[float, ...]
    """The most that an action differs from the one before it."""
    lead: tuple[float, ...]
    """The most that a target differs from the measured pose, where no action came before it."""

    def __post_init__(self) -> None:
        parts = self.bound, self.low, self.high, self.step, self.lead
        if len(set(map(len, parts))) != 1:
            raise OneiroError("the limits bound, low, high, step and lead must be equally long.")
        if not all(abs(number) <= FLOAT32_MAX for part in parts for number in part):
            raise OneiroError("each of the limits must be finite in float32.")
        if min(*self.bound, *self.step, *self.lead, *np.subtract(self.high, self.low)) < 0:
            raise OneiroError("no limit's bound, step or lead may be negative, nor its range.")

    def require_size(self, actions: int) -> None:
        if len(self.bound) != actions:
            raise OneiroError(f"'limits' must have {actions} numbers in each list, one per action.")

    def applied(
        self, spec: Spec, chunks: np.ndarray, state: np.ndarray | None, previous: np.ndarray | None
    ) -> np.ndarray:
        """Brings [B, K, D] actions within range and speed, given the [B, S] measured state.

        `previous` are the [B, D] actions that were sent last, if any were. A robot that begins out
        of range is led back into it, and never jumps there.
        """
        if not np.isfinite(chunks).all() or (state is not None and not np.isfinite(state).all()):
            raise OneiroError(
                "An action or the robot's state is NaN or infinite, so nothing was sent. Check the "
                "robot's sensors, and the policy with `oneiro inspect`."
            )
        limited = np.clip(chunks, self.low, self.high).astype(np.float32)
        for number in range(limited.shape[1]):
            if previous is None:
                around, reach = _measured(spec, state, limited[:, 0]), np.array(self.lead)
            else:
                around, reach = previous, np.array(self.step)
            limited[:, number] = np.clip(limited[:, number], around - reach, around + reach)
            previous = limited[:, number]
        return limited


def demonstrated_limits(
    spec: Spec, actions: Sequence[np.ndarray], states: Sequence[np.ndarray]
) -> MotionLimits:
    """From each episode's [T, D] actions and [T, S] states."""
    action, every = spec.action, np.concatenate(actions)
    low, high = every.min(axis=0), every.max(axis=0)
    apart = max(1, round(BOUND_SECONDS * spec.fps))
    shares = np.maximum(residual_bound(action), MOST_TARGET_BOUND * action.is_absolute)
    usual_bound = shares * (high - low) / 2
    # A delta is itself a speed, so its range is all the limit that it needs.
    bound = np.where(action.is_absolute, _travel(actions, apart, BRISK), usual_bound)
    step = np.where(action.is_absolute, _travel(actions, 1, FASTEST), high - low)
    poses = _measured(spec, np.concatenate(states) if spec.state else None, every)
    lead = np.maximum(np.quantile(np.abs(every - poses), FASTEST, axis=0), step)
    parts = np.minimum(bound, usual_bound), low, high, step, lead
    return MotionLimits(*(tuple(part.tolist()) for part in parts))


def bound_shares(action: ActionSpec, limits: MotionLimits | None) -> np.ndarray:
    """[D] the residual's bound, where an action's range spans -1 to 1."""
    if limits is None:
        return residual_bound(action)
    return (np.array(limits.bound) / action.scale).astype(np.float32)


def describe_limits(limits: MotionLimits, names: Sequence[str]) -> list[str]:
    """A line for each number of an action."""
    rows = zip(names, limits.bound, limits.low, limits.high, limits.step, strict=True)
    return [
        f"{name}: corrected by at most {bound:.3g}, kept from {low:.4g} to {high:.4g}, and changed "
        f"by at most {step:.3g} a step"
        for name, bound, low, high, step in rows
    ]


def pose_places(spec: Spec) -> list[int | None]:
    """For each target, where the state gives the pose that it aims at."""
    places = spec.action.measured_by(spec.state)
    if all(place is None for place in places) and len(spec.state) == spec.action.size:
        # The two lists have other names, but an arm's state of that size is its joints.
        is_pose = spec.action.is_absolute & spec.action.rests_at_pose
        places = [number if own else None for number, own in enumerate(is_pose)]
    return places


def measured_joints(spec: Spec) -> dict[int, int]:
    """From each target's number to its pose's place in the state. Grippers are left out."""
    places = enumerate(pose_places(spec))
    return {n: at for n, at in places if at is not None and not spec.action.is_gripper[n]}


def _travel(actions: Sequence[np.ndarray], apart: int, quantile: float) -> np.ndarray:
    """[D] how far a number moves in so many steps, among the moments at which it moves at all."""
    moves = np.abs(np.concatenate([own[apart:] - own[:-apart] for own in actions]))
    return np.array([np.quantile(own[own > 0], quantile) if own.any() else 0.0 for own in moves.T])


def _measured(spec: Spec, state: np.ndarray | None, actions: np.ndarray) -> np.ndarray:
    """[N, D] the pose that each target aims at. Where none is measured, the action stands in."""
    poses = actions.copy()
    if state is None:
        return poses
    for number, place in enumerate(pose_places(spec)):
        if place is not None:
            poses[:, number] = state[:, place]
    return poses
