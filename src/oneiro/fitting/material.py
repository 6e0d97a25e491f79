"""Which of a corpus's episodes a fit learns from, and what they hold."""

from __future__ import annotations

from oneiro.core.errors import OneiroError
from oneiro.episodes.corpus import Corpus
from oneiro.world.config import CHUNK


def training_episodes(corpus: Corpus) -> list[int]:
    numbers = [n for n, e in enumerate(corpus.entries) if not e.held_out and e.length > CHUNK]
    if not numbers:
        raise OneiroError(
            f"{corpus} has no episode of more than {CHUNK} frames. Record longer ones."
        )
    return numbers


def outcomes_in(corpus: Corpus, numbers: list[int]) -> set[bool]:
    outcomes: set[bool] = set()
    for episode in corpus.stream(numbers, frames=False):
        outcomes.add(episode.succeeded)
        if len(outcomes) == 2:
            break
    return outcomes


def successes_in(corpus: Corpus) -> list[int]:
    episodes = corpus.stream(range(len(corpus)), frames=False)
    return [number for number, episode in enumerate(episodes) if episode.succeeded]


def count_frames(corpus: Corpus, numbers: list[int]) -> int:
    return sum(corpus.entries[number].length for number in numbers)
