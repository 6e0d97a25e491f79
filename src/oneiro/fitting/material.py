"""Which of a corpus's episodes a fit learns from, and what they hold."""

from __future__ import annotations

from dataclasses import replace

from oneiro.core.errors import OneiroError
from oneiro.episodes.corpus import Corpus
from oneiro.episodes.metadata import HELD_OUT_EVERY
from oneiro.world.config import CHUNK, WorldConfig


def training_episodes(corpus: Corpus) -> list[int]:
    numbers = [n for n, e in enumerate(corpus.entries) if not e.held_out and e.length > CHUNK]
    if not numbers:
        raise OneiroError(
            f"{corpus} has no episode of more than {CHUNK} frames. Record longer ones."
        )
    return numbers


def held_out_episodes(corpus: Corpus) -> list[int]:
    return [n for n, entry in enumerate(corpus.entries) if entry.held_out and entry.length > 1]


def validation_episodes(corpus: Corpus, training: list[int]) -> list[int]:
    """Every ninth scene of those, with its replays. The audit has the tenth."""
    chosen = []
    for own in corpus.by_dataset(training):
        places: dict[object, int] = {}
        for number in own:
            place = places.setdefault(corpus.entries[number].scene or number, len(places))
            if (place + 1) % (HELD_OUT_EVERY - 1) == 0:
                chosen.append(number)
    return chosen


def having_seen(config: WorldConfig, corpus: Corpus, before: WorldConfig) -> WorldConfig:
    """`config`, with the record of a model that was `before` and has now learned from `corpus`."""
    unseen = corpus.unseen_by(before.seen_scenes, before.seen_episodes, before.spared_episodes)
    spared = {corpus.hashes[number] for number in unseen if corpus.entries[number].held_out}
    used = {*corpus.hashes} - spared | {
        corpus.hashes[number] for number, entry in enumerate(corpus.entries) if not entry.held_out
    }
    known = before.seen_episodes
    return replace(
        config,
        seen_scenes=tuple(sorted({*config.seen_scenes, *corpus.seen_scenes})),
        seen_episodes=None if known is None else tuple(sorted({*known, *used})),
        spared_episodes=tuple(sorted({*before.spared_episodes, *spared} - used)),
    )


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
