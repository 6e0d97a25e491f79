"""What an episode, a scene and a set of episodes are known by: their content, never their name."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

import numpy as np

from oneiro.episodes.episode import Episode, episode_hash


def scene_hash(frames: np.ndarray, state: np.ndarray, instruction: str) -> str:
    """Of all that can be observed before the first action."""
    content = (
        frames.tobytes() + state.astype("<f4").tobytes() + instruction.encode(errors="replace")
    )
    return hashlib.blake2b(content, digest_size=6).hexdigest()


def seeds_of(seen_scenes: Iterable[str]) -> set[str]:
    """From entries such as `tabletop:7`. One seed gives one layout under many an env's name."""
    return {name.rpartition(":")[2] for name in seen_scenes}


def labelled_digest(episodes: Iterable[Episode]) -> str:
    """It changes with any episode, instruction or label, and with their order."""
    digest = hashlib.sha256()
    for episode in episodes:
        digest.update(f"{episode_hash(episode)} {episode.instruction!a}".encode())
        digest.update(episode.success.tobytes() + episode.violations.tobytes())
    return digest.hexdigest()[:16]
