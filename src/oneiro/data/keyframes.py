"""Mining initial states: first frames, and the moments before episodes succeed or go wrong."""

from __future__ import annotations

from bisect import insort
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, zip_longest
from pathlib import Path

import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.core.files import read_json, staged_folder
from oneiro.core.monitor import SILENT, Monitor
from oneiro.core.records import from_plain
from oneiro.core.spec import MEMORY_FRAMES, WORLD_FILE, Spec
from oneiro.data.corpus import Corpus
from oneiro.data.dataset import Dataset
from oneiro.data.episode import Episode
from oneiro.data.failures import MAX_SUCCESSES, FailureClock
from oneiro.data.settings import KeyframeSettings
from oneiro.data.starts import (
    MAX_STORE_BYTES,
    STARTS_FILE,
    Kind,
    Moment,
    StartBatch,
    StartsConfig,
    start_row,
    write_starts,
)
from oneiro.runs.resume import check_output_folder


def mine_starts(
    datasets: Sequence[Path],
    settings: KeyframeSettings,
    out: Path,
    *,
    workers: int = 1,
    overwrite: bool = False,
    monitor: Monitor = SILENT,
    world: Path | None = None,
) -> list[Moment]:
    """They are as the `world` in that folder sees them; by default the one that holds `out`."""
    check_output_folder(out, STARTS_FILE, overwrite)
    # The true state at an initial state is kept where every dataset has it.
    corpus = Corpus(datasets, settings.cameras, all(Dataset(d).spec.state for d in datasets))
    monitor.warn_each(corpus.warnings)
    seen = _spec_of(world or out.absolute().parent, required=world is not None)
    if seen and (seen.adapts_episodes or corpus.spec.action.rests_at_pose):
        corpus.require_robot_of(seen, f"The world {world or out.parent}")
        corpus = corpus.seen_as(seen)
    if settings.keyframes:
        corpus.require_success_labels()
    # A replay repeats its scene's first frame, and its later frames are not the policy's doing.
    usable = [n for n, entry in enumerate(corpus.entries) if not (entry.held_out or entry.replay)]
    if not usable:
        raise OneiroError(f"{corpus} has only held-out episodes and replays. Record more.")
    shuffled = np.random.default_rng(settings.seed).permutation(usable).tolist()
    moments = [Moment(number, 0, "initial") for number in shuffled[: settings.initial]]
    if settings.keyframes:
        moments += _choose_keyframes(corpus, shuffled, settings, workers)
    moments.sort(key=lambda moment: (moment.episode, moment.step))

    spec = corpus.spec
    frames = sum(1 + MEMORY_FRAMES if moment.step else 1 for moment in moments)
    if frames * spec.pixels * 3 > MAX_STORE_BYTES:
        raise OneiroError(
            f"{len(moments)} starts would pass the limit of {MAX_STORE_BYTES >> 30} GiB. "
            "Lower --initial or --keyframes."
        )
    with staged_folder(out) as folder:
        config = StartsConfig(spec, tuple(sorted(corpus.seen_scenes)))
        write_starts(folder, config, _rows(corpus, moments, workers, monitor))
    return moments


def _spec_of(world: Path, required: bool) -> Spec | None:
    if not (path := world / WORLD_FILE).is_file():
        if required:
            raise OneiroError(f"{path} is missing. Give --world a folder from `oneiro fit world`.")
        return None
    return from_plain(Spec, read_json(path).get("spec"), path)


def _rows(
    corpus: Corpus, moments: list[Moment], workers: int, monitor: Monitor
) -> Iterator[dict[str, object]]:
    by_episode = defaultdict(list)
    for moment in moments:
        by_episode[moment.episode].append(moment)
    with monitor.task("keyframes", len(by_episode)) as progress:
        steps = {
            number: sorted({0, *(max(0, m.step - n) for m in own for n in range(MEMORY_FRAMES))})
            for number, own in by_episode.items()
        }
        stream = corpus.stream(by_episode, workers=workers, steps=steps)
        for count, (number, read) in enumerate(zip(by_episode, stream, strict=True), 1):
            # Each frame at its step. The pages between them are never touched.
            frames = np.zeros((len(read), *read.frames.shape[1:]), np.uint8)
            frames[steps[number]] = read.frames
            episode = replace(read, frames=frames)
            for moment in by_episode[number]:
                start = StartBatch.at(episode, moment.step, corpus.spec.action.rest)
                yield start_row(moment, start if corpus.spec.state else replace(start, states=None))
            progress(count)


def _choose_keyframes(
    corpus: Corpus, numbers: list[int], settings: KeyframeSettings, workers: int
) -> list[Moment]:
    """Earlier `numbers` are preferred. The episodes are read twice, and never all kept."""
    place = {number: position for position, number in enumerate(numbers)}

    def episodes() -> Iterator[tuple[int, Episode]]:
        return zip(sorted(numbers), corpus.stream(sorted(numbers), False, workers), strict=True)

    successes: dict[str, list[tuple[int, Episode]]] = defaultdict(list)
    for number, episode in episodes():
        own = successes[episode.instruction]
        if episode.succeeded:
            insort(own, (place[number], episode), key=lambda pair: pair[0])
            del own[MAX_SUCCESSES:]
    clocks = {task: FailureClock([e for _, e in own]) for task, own in successes.items()}
    moments = [
        Moment(number, max(0, event - settings.lead) // settings.align * settings.align, kind)
        for number, episode in episodes()
        for kind, event in _events(episode, clocks[episode.instruction])
    ]
    by_kind: dict[Kind, list[Moment]] = defaultdict(list)
    for moment in sorted(moments, key=lambda moment: place[moment.episode]):
        by_kind[moment.kind].append(moment)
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
