"""`audit`: testing a video world model on held-out real episodes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from oneiro.backend.device import fast_dtype
from oneiro.backend.noise import derive_seed
from oneiro.core.files import staged_folder, write_bytes, write_document
from oneiro.core.hub import local_folder
from oneiro.core.monitor import SILENT, Monitor
from oneiro.core.spec import AUDIT_FILE
from oneiro.data.corpus import Corpus
from oneiro.data.media import encode_clip
from oneiro.evaluation.audits.criteria import Audit
from oneiro.evaluation.audits.evidence import read_evidence, store_audit, write_evidence
from oneiro.evaluation.audits.findings import Findings
from oneiro.evaluation.audits.replays import Replay, replay_episodes
from oneiro.evaluation.audits.task_findings import TaskFindings
from oneiro.evaluation.settings import AuditSettings
from oneiro.runs.resume import check_output_folder
from oneiro.world_model.video.config import SuccessRule
from oneiro.world_model.video.imagination import Imagination
from oneiro.world_model.video.loading import load_world, read_world_config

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
        check_output_folder(out, AUDIT_FILE, overwrite)
    folder = local_folder(name)
    config = read_world_config(folder)
    # Replays need no state, so a dataset without one leaves only the state reader untested.
    corpus = Corpus.of_world(datasets, config.spec, f"The world {name}")
    corpus.require_success_labels()
    for dataset in corpus.datasets:
        config.head.model.require_instructions(config, dataset.tasks, str(dataset.root))
    unseen = corpus.unseen_by(config.seen_scenes, config.seen_episodes, config.spared_episodes)
    numbers = [n for n in corpus.distinct(unseen) if corpus.entries[n].length > 1]
    rule = settings.success.over(config.success)
    given = [episode.instruction for episode in corpus.stream(range(len(corpus)), frames=False)]
    numbers = _sample(numbers, given, settings.episodes)

    tasks = TaskFindings(given, settings.same_task, config.head.model.reads_instructions)
    findings = Findings(config.spec, settings.videos if out else 0, tasks)
    if numbers:
        imagination = Imagination(load_world(folder, device, fast_dtype(device)))
        with monitor.task("audit", len(numbers)) as progress:
            replays = _replays(imagination, corpus, numbers, rule, settings.seed, workers, tasks)
            for done, (number, replay) in enumerate(zip(numbers, replays, strict=True), start=1):
                findings.add(number, corpus.hashes[number], replay, corpus.watched_in(number))
                progress(done)
    result, evidence = findings.summarise(
        read_evidence(folder), rule, settings.same_task, trained_on=len(corpus) - len(unseen)
    )
    write_evidence(folder, evidence)
    with suppress(OSError):  # The evidence is what `train` goes by, and it has been kept.
        store_audit(folder, result)
    return _save(out, result, findings, config.spec.frame_rate) if out else result


def _sample(numbers: list[int], instructions: list[str], most: int) -> list[int]:
    """Evenly spread through each task, which even steps would miss where tasks take turns."""
    by_task = sorted(numbers, key=lambda number: instructions[number])
    places = np.linspace(0, len(numbers) - 1, min(len(numbers), most), dtype=int)
    return sorted(by_task[place] for place in places)


def _replays(
    imagination: Imagination,
    corpus: Corpus,
    numbers: list[int],
    rule: SuccessRule,
    seed: int,
    workers: int,
    tasks: TaskFindings,
) -> Iterator[Replay]:
    longest = max(corpus.entries[number].length for number in numbers)
    rows = min(MOST_ROWS, max(1, BATCH_BYTES // (3 * corpus.spec.pixels * longest)))
    # From far off in the list, since neighbours may be replays of one episode.
    scripts = [episode.actions for episode in corpus.stream(numbers, frames=False)]
    others = scripts[len(scripts) // 2 :] + scripts[: len(scripts) // 2]
    for first in range(0, len(numbers), rows):
        episodes = list(corpus.stream(numbers[first : first + rows], workers=workers))
        own_seed = derive_seed(seed, "audit", first)
        tasks.try_other_instructions(imagination, episodes, rule, own_seed)
        yield from replay_episodes(
            imagination, episodes, others[first : first + rows], rule, own_seed
        )


def _save(out: Path, result: Audit, findings: Findings, fps: float) -> Audit:
    names = []
    with staged_folder(out) as folder:
        for name, frames in findings.videos():
            content, suffix = encode_clip(frames, fps, "mp4")
            names.append(f"videos/{name}.{suffix}")
            write_bytes(folder / names[-1], content)
        result = replace(result, videos=tuple(str(out / name) for name in names))
        write_document(folder / AUDIT_FILE, "audit", result)
    return result
