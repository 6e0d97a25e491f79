"""One recorded episode, in memory."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

import numpy as np

from oneiro.core.interfaces import Scene


@dataclass(frozen=True)
class Episode:
    """Row t holds frame t, the action taken there, and what that action led to."""

    instruction: str
    frames: np.ndarray
    """[T, V, H, W, 3] uint8. To save memory, it may hold only those that will be looked at."""
    states: np.ndarray
    """[T, S]"""
    actions: np.ndarray
    """[T, D]"""
    success: np.ndarray
    """[T] true where frame t + 1 shows the task accomplished"""
    violations: np.ndarray
    """[T, C] true where action t caused one"""
    scene: Scene | None = None
    replay: bool = False
    rest: np.ndarray | None = None
    """[D] holding still before the first frame, where that differs between episodes"""
    rewards: np.ndarray | None = None
    """[T] the environment's own, while an episode is on its way into a dataset"""

    def __len__(self) -> int:
        return len(self.actions)

    @property
    def succeeded(self) -> bool:
        return bool(self.success.any())

    @property
    def steps_until_success(self) -> int:
        """With the step that first succeeds, or all steps if none does."""
        return int(self.success.argmax()) + 1 if self.succeeded else len(self)


def episode_hash(episode: Episode) -> str:
    """Not of the frames, which change when a dataset is encoded again."""
    numbers = np.concatenate([episode.actions, episode.states], axis=1).astype("<f4")
    return hashlib.blake2b(numbers.tobytes(), digest_size=6).hexdigest()
