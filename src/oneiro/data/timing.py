"""From a robot's control steps to a world model's frames, and holding still before the first."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from oneiro.core.spec import ActionSpec
from oneiro.data.episode import Episode

# A state further than this from the first target, in halves of the range, is in other units.
FURTHEST_POSE = 0.5


def frame_actions(actions: np.ndarray, stride: int, action: ActionSpec) -> np.ndarray:
    """[T, D] actions to [ceil(T / stride), D]: for each frame, the mean of those that follow it.

    A mean keeps each number's range, and leaves no action without an effect.
    """
    if stride == 1:
        return actions
    whole = action.pad(actions, -(-len(actions) // stride) * stride)
    return np.asarray(whole.reshape(-1, stride, action.size).mean(axis=1))


def thinned(episode: Episode, stride: int, action: ActionSpec) -> Episode:
    """Every `stride`-th step. A success or a violation between two of them is not lost.

    The frames stay as they are, since only those that are wanted have been decoded.
    """
    if stride == 1:
        return episode
    firsts, success = np.arange(0, len(episode), stride), episode.success
    return replace(
        episode,
        states=episode.states[firsts],
        actions=frame_actions(episode.actions, stride, action),
        success=np.logical_or.reduceat(success, firsts) if len(success) else success,
        violations=np.logical_or.reduceat(episode.violations, firsts),
    )


def first_pose(episode: Episode, action: ActionSpec, state: Sequence[str]) -> np.ndarray:
    """[D] the action that holds the robot where the episode begins. `state` names its numbers."""
    first = episode.actions[0]
    places = enumerate(action.measured_by(state))
    pose = np.array(
        [first[n] if place is None else episode.states[0, place] for n, place in places]
    )
    near = np.abs(pose - first) <= FURTHEST_POSE * action.scale
    return np.where(action.is_absolute, np.where(near, pose, first), 0).astype(np.float32)
