"""Mining starts: episodes' first frames, and the moments before they succeed or go wrong."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path

import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.core.files import check_output_folder, staged_folder
from oneiro.core.monitor import SILENT, Monitor
from oneiro.core.spec import MEMORY_FRAMES
from oneiro.episodes.corpus import Corpus
from oneiro.episodes.dataset import Dataset
from oneiro.episodes.episode import Episode
from oneiro.episodes.failures import FailureClock
from oneiro.episodes.settings import KeyframeSettings
from oneiro.episodes.starts import (
    MAX_STORE_BYTES,
    STARTS_FILE,
    STARTS_TABLE,
    Kind,
    Moment,
    StartBatch,
    StartsConfig,
    start_row,
    write_starts,
)


def mine_starts(
    datasets: Sequence[Path],
    settings: KeyframeSettings,
    out: Path,
    *,
    workers: int = 1,
    overwrite: bool = False,
    monitor: Monitor = SILENT,
) -> list[Moment]:
    check_output_folder(out, (STARTS_FILE, STARTS_TABLE), overwrite)
    # The true state at a start is kept where every dataset has it.
    corpus = Corpus(datasets, settings.cameras, all(Dataset(d).spec.state for d in datasets))
    if settings.keyframes:
        corpus.require_success_labels()
    # A replay repeats its scene's first frame, and its later frames are not the policy's doing.
    usable = [n for n, entry in enumerate(corpus.entries) if not (entry.held_out or entry.replay)]
    if not usable:
        raise OneiroError(f"{corpus} has only held-out episodes and replays. Record more.")
    shuffled = np.random.default_rng(settings.seed).permutation(usable).tolist()
    moments = [Moment(number, 0, "initial") for number in shuffled[: settings.initial]]
    if settings.keyframes:
        episodes = dict(zip(usable, corpus.stream(usable, False, workers), strict=True))
        moments += _choose_keyframes({number: episodes[number] for number in shuffled}, settings)
    moments.sort(key=lambda moment: (moment.episode, moment.step))

    spec = corpus.spec
    frames = sum(1 + MEMORY_FRAMES * bool(moment.step) for moment in moments)
    if frames * spec.pixels * 3 > MAX_STORE_BYTES:
        raise OneiroError(
            f"{len(moments)} starts would pass the limit of {MAX_STORE_BYTES >> 30} GiB. "
            "Lower --initial or --keyframes."
        )
    by_episode = defaultdict(list)
    for moment in moments:
        by_episode[moment.episode].append(moment)
    rows: list[dict[str, object]] = []
    with monitor.task("keyframes", len(moments)) as progress:
        stream = corpus.stream(by_episode, workers=workers)
        for own, episode in zip(by_episode.values(), stream, strict=True):
            for moment in own:
                start = StartBatch.at(episode, moment.step, spec.action.rest)
                rows.append(start_row(moment, start, episode.states[moment.step].tolist()))
            progress(len(rows))
    with staged_folder(out) as folder:
        write_starts(folder, StartsConfig(spec, tuple(sorted(corpus.seen_scenes))), rows)
    return moments


def _choose_keyframes(episodes: dict[int, Episode], settings: KeyframeSettings) -> list[Moment]:
    successes: dict[str, list[Episode]] = defaultdict(list)
    for episode in episodes.values():
        successes[episode.instruction] += [episode] * episode.succeeded
    clocks = {task: FailureClock(own) for task, own in successes.items()}
    by_kind: dict[Kind, list[Moment]] = defaultdict(list)
    for number, episode in episodes.items():
        for kind, event in _events(episode, clocks[episode.instruction]):
            step = max(0, event - settings.lead) // settings.align * settings.align
            by_kind[kind].append(Moment(number, step, kind))
    in_turn = chain.from_iterable(zip_longest(*by_kind.values()))
    return list(islice(filter(None, in_turn), settings.keyframes))


def _events(episode: Episode, clock: FailureClock) -> Iterator[tuple[Kind, int]]:
    """Each kind of event in the episode, with the action that first brought it about."""
    end = len(episode)
    if episode.succeeded:
        end = int(episode.success.argmax())
        yield "success", end
    else:
        yield "failure", clock.step_of_failure(episode)
    # After a success there is nothing left to decide.
    violated = episode.violations[: end + 1].any(axis=1)
    if violated.any():
        yield "violation", int(violated.argmax())
