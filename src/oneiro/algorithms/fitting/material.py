"""Which of a corpus's episodes a fit learns from, and what they hold."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from oneiro.core.errors import OneiroError
from oneiro.core.migrations import split_of_version_1
from oneiro.core.records import NOT_RECORDED, from_plain
from oneiro.data.corpus import Corpus, has_robot_settings, held_out_ids
from oneiro.data.metadata import HELD_OUT_EVERY
from oneiro.world_model.video.config import CHUNK, WorldConfig


@dataclass(frozen=True)
class Split:
    """The episodes that a world model is not trained on, by their numbers in the corpus."""

    validation: tuple[int, ...]
    """They choose the weights to keep, and calibrate the reward and cost models."""
    test: tuple[int, ...]
    """They are left for the audit."""


def split_episodes(corpus: Corpus, stored: Any, source: object) -> Split:
    """`stored` is the split of the fit that is being resumed, which keeps it."""
    held_out = held_out_ids(corpus.entries)
    if stored is None:
        validation = _validation_episodes(corpus, training_episodes(corpus, held_out))
        return Split(tuple(validation), tuple(held_out))
    if stored == NOT_RECORDED:
        by_number = held_out_ids(corpus.listed_entries)
        stored = split_of_version_1(by_number, held_out, has_robot_settings(corpus.spec))
    return from_plain(Split, stored, source)


def training_episodes(corpus: Corpus, held_out: Iterable[int]) -> list[int]:
    left_out = set(held_out)
    numbers = [n for n, e in enumerate(corpus.entries) if n not in left_out and e.length > CHUNK]
    if not numbers:
        raise OneiroError(
            f"{corpus} has no episode of more than {CHUNK} frames. Record longer ones."
        )
    return numbers


def held_out_episodes(corpus: Corpus) -> list[int]:
    return [n for n, entry in enumerate(corpus.entries) if entry.held_out and entry.length > 1]


def _validation_episodes(corpus: Corpus, training: list[int]) -> list[int]:
    """Every ninth scene of those, with its replays. The audit has the tenth."""
    chosen = []
    for own in corpus.by_dataset(training):
        places: dict[object, int] = {}
        for number in own:
            place = places.setdefault(corpus.entries[number].scene or number, len(places))
            if (place + 1) % (HELD_OUT_EVERY - 1) == 0:
                chosen.append(number)
    return chosen


def having_seen(
    config: WorldConfig, corpus: Corpus, before: WorldConfig, held_out: Iterable[int]
) -> WorldConfig:
    """`config`, with the record of a model that was `before` and has now learned from `corpus`."""
    unseen = corpus.unseen_by(before.seen_scenes, before.seen_episodes, before.spared_episodes)
    left_out = set(held_out)
    spared = {corpus.hashes[number] for number in unseen if number in left_out}
    trained_on = {own for number, own in enumerate(corpus.hashes) if number not in left_out}
    used = {*corpus.hashes} - spared | trained_on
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


def count_frames(corpus: Corpus, numbers: list[int]) -> int:
    return sum(corpus.entries[number].length for number in numbers)
