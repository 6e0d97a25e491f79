"""`audit`: can this world be trusted? It is tried on real episodes that it has never seen."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from oneiro.backend.device import fast_dtype
from oneiro.backend.noise import derive_seed
from oneiro.core.files import (
    check_output_folder,
    fingerprint,
    staged_folder,
    write_bytes,
    write_document,
)
from oneiro.core.hub import local_folder
from oneiro.core.monitor import SILENT, Monitor
from oneiro.core.spec import require_compatible
from oneiro.episodes.corpus import Corpus
from oneiro.episodes.media import encode_clip, side_by_side
from oneiro.evaluation.replays import Replay, replay_episodes
from oneiro.evaluation.settings import AuditSettings
from oneiro.evaluation.trust import Audit, PictureError, find_faults, rate
from oneiro.world.classifiers import task_rows
from oneiro.world.config import AUDIT_FILE, CHUNK, WorldConfig
from oneiro.world.imagination import Imagination
from oneiro.world.loading import load_world, read_world_config

BATCH_BYTES, MOST_ROWS = 2**29, 128


def audit(
    name: Path,
    datasets: Sequence[Path],
    settings: AuditSettings,
    out: Path | None,
    device: torch.device,
    *,
    workers: int = 1,
    overwrite: bool = False,
    monitor: Monitor = SILENT,
) -> Audit:
    if out:
        check_output_folder(out, (AUDIT_FILE, "videos"), overwrite)
    folder = local_folder(name)
    config = read_world_config(folder)
    corpus = Corpus(datasets, config.spec.cameras)
    require_compatible(config.spec, f"The world {name}", corpus.spec, corpus)
    corpus.require_success_labels()
    for dataset in corpus.datasets if config.judge == "frames_and_task" else ():
        task_rows(config.instructions, dataset.tasks, str(dataset.root))
    unseen = corpus.unseen_by(config.seen_scenes, config.seen_episodes)
    numbers = [n for n in unseen if corpus.entries[n].length > 1]
    numbers = [
        numbers[n]
        for n in np.linspace(0, len(numbers) - 1, min(len(numbers), settings.episodes), dtype=int)
    ]

    findings = _Findings(settings.videos if out else 0)
    if numbers:
        imagination = Imagination(load_world(folder, device, fast_dtype(device)))
        with monitor.task("audit", len(numbers)) as progress:
            replays = _replays(imagination, corpus, numbers, settings, workers)
            for done, (number, replay) in enumerate(zip(numbers, replays, strict=True), start=1):
                findings.add(number, replay)
                progress(done)
    result = findings.judged(folder, settings, trained_on=len(corpus) - len(unseen))
    _remember(folder, result, monitor)
    return _save(out, result, findings, config) if out else result


def _replays(
    imagination: Imagination,
    corpus: Corpus,
    numbers: list[int],
    settings: AuditSettings,
    workers: int,
) -> Iterator[Replay]:
    longest = max(corpus.entries[number].length for number in numbers)
    rows = min(MOST_ROWS, max(1, BATCH_BYTES // (3 * corpus.spec.pixels * longest)))
    # From far off in the list, since neighbours may be replays of one episode.
    scripts = [episode.actions for episode in corpus.stream(numbers, frames=False)]
    others = scripts[len(scripts) // 2 :] + scripts[: len(scripts) // 2]
    for first in range(0, len(numbers), rows):
        episodes = list(corpus.stream(numbers[first : first + rows], workers=workers))
        seed = derive_seed(settings.seed, "audit", first)
        yield from replay_episodes(
            imagination, episodes, others[first : first + rows], settings.success, seed
        )


class _Findings:
    """Keeps numbers from every replay, and frames only from the worst."""

    def __init__(self, videos: int) -> None:
        self._videos = videos
        self._wrong: dict[bool, list[bool]] = {False: [], True: []}
        self._follows: list[bool] = []
        self._errors: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(3))
        self.worst: list[tuple[int, Replay]] = []

    def add(self, number: int, replay: Replay) -> None:
        self._wrong[replay.real.succeeded].append(replay.succeeded != replay.real.succeeded)
        self._follows += [] if replay.follows is None else [replay.follows]
        for step, pair in enumerate(zip(replay.errors, replay.frozen_errors, strict=True)):
            self._errors[_horizon(step + 1)] += (*pair, 1)
        if self._videos:  # A copy, since a view would keep its whole batch.
            self.worst.append((number, replace(replay, frames=replay.frames.copy())))
            self.worst = sorted(self.worst, key=lambda pair: _badness(pair[1]))[-self._videos :]

    def judged(self, world: Path, settings: AuditSettings, trained_on: int) -> Audit:
        false, missed = self._wrong[False], self._wrong[True]
        errors = [
            PictureError(steps, *np.sqrt(sums[:2] / sums[2]).tolist())
            for steps, sums in sorted(self._errors.items())
        ]
        faults, gaps = find_faults(false, missed, self._follows, errors)
        if gaps and trained_on:
            gaps.append(
                f"{trained_on} episodes were left out, since it may have been fitted to them."
            )
        rates: dict[str, Any] = {}
        for name, flags in (
            ("false_success", false),
            ("missed_success", missed),
            ("follows_actions", self._follows),
        ):
            rates[name], rates[f"{name}_interval"] = rate(flags)
        return Audit(
            trusted=not faults and not gaps,
            failed=bool(faults),
            reasons=(*faults, *gaps) or ("It passed every check.",),
            fingerprint=fingerprint(world),
            rule=settings.success,
            episodes=len(false) + len(missed),
            episodes_trained_on=trained_on,
            failures=len(false),
            successes=len(missed),
            picture_error=tuple(errors),
            **rates,
        )


def _horizon(steps: int) -> int:
    """8, 16, 32 and so on."""
    return max(CHUNK, 1 << (steps - 1).bit_length())


def _badness(replay: Replay) -> tuple[bool, bool, float]:
    """A false success is worst: it is what a policy would be paid for."""
    wrong = replay.succeeded != replay.real.succeeded
    return wrong and replay.succeeded, wrong, float(replay.errors.mean())


def _remember(world: Path, result: Audit, monitor: Monitor) -> None:
    """For `train`. An audit that showed nothing does not replace one that did."""
    if result.trusted or result.failed:
        try:
            write_document(world / AUDIT_FILE, "audit", result)
        except OSError:
            monitor.warn(f"{world} cannot be written to, so `train` will not know of this audit.")


def _save(out: Path, result: Audit, findings: _Findings, config: WorldConfig) -> Audit:
    names = []
    with staged_folder(out) as folder:
        for place, (number, replay) in enumerate(reversed(findings.worst), start=1):
            real, imagined = (
                ("failure", "success")[flag] for flag in (replay.real.succeeded, replay.succeeded)
            )
            frames = side_by_side(replay.real.frames[1:], replay.frames)
            content, suffix = encode_clip(frames, config.spec.fps, "mp4")
            names.append(
                f"videos/{place:02d}-episode-{number}-real-{real}-imagined-{imagined}.{suffix}"
            )
            write_bytes(folder / names[-1], content)
        result = replace(result, videos=tuple(str(out / name) for name in names))
        write_document(folder / AUDIT_FILE, "audit", result)
    return result
