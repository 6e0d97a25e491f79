"""Playing recorded actions in a world, from their first frame, and comparing with what happened."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from oneiro.episodes.episode import Episode
from oneiro.episodes.starts import StartBatch
from oneiro.world.config import CHUNK, SuccessRule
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
    """Whether its own actions give truer frames than another episode's. None if those are equal."""


def replay_episodes(
    imagination: Imagination,
    episodes: Sequence[Episode],
    others: Sequence[np.ndarray],
    rule: SuccessRule,
    seed: int,
) -> list[Replay]:
    """`others` has, for each episode, the actions of another."""
    action = imagination.world.config.spec.action
    starts = StartBatch.joined([StartBatch.at(episode, 0, action.rest) for episode in episodes])
    # A recording stops soon after its success, which would have lasted. So it gets a chunk more.
    scripts = [action.pad(e.actions, len(e) + CHUNK * e.succeeded) for e in episodes]
    played = _play(imagination, starts, scripts, seed)
    swapped = [action.pad(actions, FOLLOWING_STEPS)[:FOLLOWING_STEPS] for actions in others]
    misled = _play(imagination, starts, swapped, seed)

    replays = []
    for episode, (frames, success), other, (wrong, _) in zip(
        episodes, played, swapped, misled, strict=True
    ):
        later = episode.frames[1:]
        errors, early = _errors(frames[: len(later)], later), min(len(later), FOLLOWING_STEPS)
        follows = errors[:early].sum() < _errors(wrong[:early], later[:early]).sum()
        differs = not np.array_equal(episode.actions[:early], other[:early])
        lasted = len(success) >= rule.frames and lasting_success(success[None], rule).any()
        replays.append(
            Replay(
                episode, frames[: len(later)], bool(lasted), errors,
                _errors(episode.frames[:1], later), bool(follows) if differs else None,
            )
        )  # fmt: skip
    return replays


def _play(
    imagination: Imagination, starts: StartBatch, scripts: list[np.ndarray], seed: int
) -> list[tuple[np.ndarray, torch.Tensor]]:
    """Each script's frames and success probabilities."""
    world, lengths = imagination.world, np.array([len(script) for script in scripts])
    steps = -(-lengths.max() // CHUNK) * CHUNK
    padded = np.stack([world.config.spec.action.pad(script, steps) for script in scripts])
    frames = np.zeros((len(scripts), steps, *starts.frames.shape[2:]), np.uint8)
    success = torch.zeros(len(scripts), steps)
    imagination.begin(starts, 1, seed)
    for step in range(0, steps, CHUNK):
        rows, chunk = imagination.rows, slice(step, step + CHUNK)
        found = imagination.advance(
            torch.as_tensor(padded[rows, chunk], device=world.device), CHUNK
        )
        success[rows, chunk], frames[rows, chunk] = found[0].cpu(), found[1].cpu().numpy()
        imagination.keep(np.flatnonzero(lengths[rows] > step + CHUNK))
    return [(frames[row, :length], success[row, :length]) for row, length in enumerate(lengths)]


def _errors(frames: np.ndarray, real: np.ndarray) -> np.ndarray:
    return np.asarray(np.square(frames.astype(np.float32) - real).mean(axis=(1, 2, 3, 4)))
