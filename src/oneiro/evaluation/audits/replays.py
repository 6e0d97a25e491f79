"""Open-loop replays of recorded actions in a world model, compared with what happened."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from oneiro.core.spec import ActionSpec
from oneiro.data.episode import Episode
from oneiro.data.starts import StartBatch
from oneiro.rollout.imagined import replay_actions
from oneiro.world_model.video.config import CHUNK, SuccessRule
from oneiro.world_model.video.imagination import Imagination
from oneiro.world_model.video.success import succeeds

# Early on, other actions have had an effect and the world model's own errors have not yet built up.
FOLLOWING_STEPS = 2 * CHUNK


@dataclass(frozen=True)
class Replay:
    real: Episode
    frames: np.ndarray
    """[T - 1, V, H, W, 3] imagined, for the real ones after the first"""
    succeeded: bool
    errors: np.ndarray
    """[T - 1] mean squared errors, in levels"""
    frozen_errors: np.ndarray
    """Likewise, of the first frame held still."""
    follows: bool | None
    """Whether its own actions predict it better than another episode's. None if they are equal."""
    violations: dict[str, np.ndarray]
    """For each channel that counts in its task, [T] flags of the real episode's actions."""
    states: np.ndarray
    """[(T - 1) // 8, S] read at frames 8, 16 and so on"""


def replay_episodes(
    imagination: Imagination,
    episodes: Sequence[Episode],
    others: Sequence[np.ndarray],
    rule: SuccessRule,
    seed: int,
) -> list[Replay]:
    """`others` has, for each episode, the actions of another."""
    config = imagination.world.config
    action, channels = config.spec.action, config.spec.cost_channels
    starts, scripts = _scripted(episodes, action)
    played = replay_actions(imagination, starts, scripts, seed)
    swapped = [action.pad(actions, FOLLOWING_STEPS)[:FOLLOWING_STEPS] for actions in others]
    misled = replay_actions(imagination, starts, swapped, seed)

    replays = []
    for episode, (_, frames, success, violated, states), other, wrong, counted in zip(
        episodes, played, swapped, misled, config.counted_channels(starts.tasks), strict=True
    ):
        later = episode.frames[1:]
        errors, early = _errors(frames[: len(later)], later), min(len(later), FOLLOWING_STEPS)
        follows = errors[:early].sum() < _errors(wrong.frames[:early], later[:early]).sum()
        differs = not np.array_equal(episode.actions[:early], other[:early])
        replays.append(
            Replay(
                episode, frames[: len(later)], succeeds(success, rule), errors,
                _errors(episode.frames[:1], later), bool(follows) if differs else None,
                {channels[c]: violated[: len(episode), c] for c in np.flatnonzero(counted)},
                states[: len(later) // CHUNK],
            )
        )  # fmt: skip
    return replays


def succeed_under(
    imagination: Imagination,
    episodes: Sequence[Episode],
    instructions: Sequence[str],
    rule: SuccessRule,
    seed: int,
) -> list[bool]:
    """Whether each episode's actions succeed when the instruction is that one instead."""
    starts, scripts = _scripted(episodes, imagination.world.config.spec.action)
    asked = replace(starts, instructions=tuple(instructions))
    return [
        succeeds(one.success, rule) for one in replay_actions(imagination, asked, scripts, seed)
    ]


def replay_beside(
    imagination: Imagination, episode: Episode, rule: SuccessRule
) -> tuple[np.ndarray, bool, np.ndarray]:
    """Frames that line up with the episode's, success as an audit counts it, and violations."""
    starts, scripts = _scripted([episode], imagination.world.config.spec.action)
    (played,) = replay_actions(imagination, starts, scripts)
    frames = np.concatenate([episode.frames[:1], played.frames[: len(episode) - 1]])
    return frames, succeeds(played.success, rule), played.violated[: len(episode)]


def _scripted(
    episodes: Sequence[Episode], action: ActionSpec
) -> tuple[StartBatch, list[np.ndarray]]:
    starts = StartBatch.joined([StartBatch.at(episode, 0, action.rest) for episode in episodes])
    # A recording stops soon after its success, which would have lasted. So it gets a chunk more.
    return starts, [action.pad(e.actions, len(e) + CHUNK * e.succeeded) for e in episodes]


def _errors(frames: np.ndarray, real: np.ndarray) -> np.ndarray:
    return np.asarray(np.square(frames.astype(np.float32) - real).mean(axis=(1, 2, 3, 4)))
