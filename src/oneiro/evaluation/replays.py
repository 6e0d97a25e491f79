"""Open-loop replays of recorded actions in a world model, compared with what happened."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from oneiro.core.spec import ActionSpec
from oneiro.episodes.episode import Episode
from oneiro.episodes.starts import StartBatch
from oneiro.world.config import CHUNK, VIOLATION_THRESHOLD, SuccessRule
from oneiro.world.env import lasting_success
from oneiro.world.imagination import Imagination

# Early on, other actions have had an effect and the world's own errors have not yet built up.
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


class Played(NamedTuple):
    frames: np.ndarray  # [T, V, H, W, 3]
    success: torch.Tensor  # [T]
    violated: np.ndarray  # [T, channels]
    states: np.ndarray  # [chunks, S]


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
    played = play_scripts(imagination, starts, scripts, seed)
    swapped = [action.pad(actions, FOLLOWING_STEPS)[:FOLLOWING_STEPS] for actions in others]
    misled = play_scripts(imagination, starts, swapped, seed)

    replays = []
    for episode, (frames, success, violated, states), other, (wrong, *_), counted in zip(
        episodes, played, swapped, misled, config.counted_channels(starts.tasks), strict=True
    ):
        later = episode.frames[1:]
        errors, early = _errors(frames[: len(later)], later), min(len(later), FOLLOWING_STEPS)
        follows = errors[:early].sum() < _errors(wrong[:early], later[:early]).sum()
        differs = not np.array_equal(episode.actions[:early], other[:early])
        replays.append(
            Replay(
                episode, frames[: len(later)], _lasts(success, rule), errors,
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
    return [_lasts(one.success, rule) for one in play_scripts(imagination, asked, scripts, seed)]


def imagine_again(imagination: Imagination, episode: Episode) -> Played:
    """From its first frame, so that each imagined frame stands beside the real one."""
    start = StartBatch.at(episode, 0, imagination.world.config.spec.action.rest)
    (played,) = play_scripts(imagination, start, [episode.actions], 0)
    return played._replace(frames=np.concatenate([episode.frames[:1], played.frames[:-1]]))


def _scripted(
    episodes: Sequence[Episode], action: ActionSpec
) -> tuple[StartBatch, list[np.ndarray]]:
    starts = StartBatch.joined([StartBatch.at(episode, 0, action.rest) for episode in episodes])
    # A recording stops soon after its success, which would have lasted. So it gets a chunk more.
    return starts, [action.pad(e.actions, len(e) + CHUNK * e.succeeded) for e in episodes]


def _lasts(success: torch.Tensor, rule: SuccessRule) -> bool:
    return len(success) >= rule.frames and bool(lasting_success(success[None], rule).any())


def play_scripts(
    imagination: Imagination, starts: StartBatch, scripts: list[np.ndarray], seed: int
) -> list[Played]:
    world, lengths = imagination.world, np.array([len(script) for script in scripts])
    steps = -(-lengths.max() // CHUNK) * CHUNK
    padded = np.stack([world.config.spec.action.pad(script, steps) for script in scripts])
    frames = np.zeros((len(scripts), steps, *starts.frames.shape[2:]), np.uint8)
    success = torch.zeros(len(scripts), steps)
    violated = np.zeros((len(scripts), steps, len(world.config.spec.cost_channels)), bool)
    states = np.zeros((len(scripts), steps // CHUNK, len(world.config.spec.state)), np.float32)
    imagination.begin(starts, 1, seed)
    for step in range(0, steps, CHUNK):
        rows, chunk = imagination.rows, slice(step, step + CHUNK)
        found = imagination.advance(
            torch.as_tensor(padded[rows, chunk], device=world.device), CHUNK
        )
        success[rows, chunk], frames[rows, chunk] = found.success.cpu(), found.frames.cpu().numpy()
        violated[rows, chunk] = (found.costs > VIOLATION_THRESHOLD).cpu().numpy()
        states[rows, step // CHUNK] = found.state.cpu().numpy()
        imagination.keep(np.flatnonzero(lengths[rows] > step + CHUNK))
    return [
        Played(frames[row, :length], success[row, :length], violated[row, :length], states[row])
        for row, length in enumerate(lengths)
    ]


def _errors(frames: np.ndarray, real: np.ndarray) -> np.ndarray:
    return np.asarray(np.square(frames.astype(np.float32) - real).mean(axis=(1, 2, 3, 4)))
