"""What an episode, a scene and a set of episodes are known by: their content, never their name."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

import numpy as np

from oneiro.data.episode import Episode, episode_hash

BLOCK, SAME_LEVELS = 4, 8.0


def scene_hash(frames: np.ndarray, state: np.ndarray, instruction: str) -> str:
    """Of all that can be observed before the first action."""
    parts = frames.tobytes(), state.astype("<f4").tobytes(), instruction.encode(errors="replace")
    return hashlib.blake2b(b"".join(parts), digest_size=6).hexdigest()


def scene_numbers(episodes: Iterable[Episode]) -> list[int]:
    """For stored episodes, a number that is equal for those that began alike.

    Video never gives back quite the same frame twice, so these are compared and not hashed.
    """
    # By instruction and first state, the first picture of each numbered scene.
    known: dict[tuple[str, bytes], dict[int, np.ndarray]] = {}
    numbers, count = [], 0
    for episode in episodes:
        # [V, H, W, 3] to the mean of each block, which evens out the codec's errors.
        picture = episode.frames[0].astype(np.float32)
        for axis in (1, 2):
            picture = np.add.reduceat(picture, range(0, picture.shape[axis], BLOCK), axis) / BLOCK
        pictures = known.setdefault((episode.instruction, episode.states[0].tobytes()), {})
        alike = (n for n, other in pictures.items() if abs(other - picture).max() < SAME_LEVELS)
        if (number := next(alike, count)) == count:
            pictures[number] = picture
            count += 1
        numbers.append(number)
    return numbers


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
