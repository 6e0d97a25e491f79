"""`fit policy --teacher`: distilling a residual into the weights of its base."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from oneiro.algorithms.fitting.clone_job import CloneJob
from oneiro.algorithms.fitting.cloning import choose_episodes, episodes_digest, fit_and_export
from oneiro.algorithms.fitting.imitation import MAX_FRAME_BYTES, read_every, require_room
from oneiro.algorithms.fitting.settings import CloneSettings
from oneiro.algorithms.fitting.teacher import Teacher
from oneiro.core.errors import OneiroError
from oneiro.core.files import fingerprint
from oneiro.core.monitor import SILENT, Monitor
from oneiro.core.records import to_plain
from oneiro.core.spec import require_compatible
from oneiro.data.corpus import Corpus
from oneiro.evaluation.rounds import ImproveFolder
from oneiro.policies.config import POLICY_FILE
from oneiro.runs.folder import RunFolder
from oneiro.runs.resume import check_output_folder
from oneiro.world_model.latent.config import read_latent_config

NAME_DATASETS = "Name the recorded episodes: `oneiro fit policy DATASET... --teacher {}`."


def distil_residual(
    teacher: Teacher,
    datasets: Sequence[Path],
    settings: CloneSettings,
    out: Path,
    device: torch.device,
    *,
    workers: int = 1,
    resume: bool = False,
    overwrite: bool = False,
    monitor: Monitor = SILENT,
) -> dict[str, Any]:
    """Without `datasets`, it takes those that the residual was learned from."""
    spec, student = teacher.config.spec, teacher.student
    datasets = datasets or learned_from(teacher.folder)
    corpus = Corpus(datasets, spec.cameras, bool(spec.state), settings.every or 0)
    require_compatible(spec, f"The policy {teacher.folder}", corpus.spec, corpus)
    inputs = *teacher.residuals, student.folder, *student.other_folders()
    check_output_folder(out, POLICY_FILE, overwrite, resume, inputs=inputs)
    chosen = choose_episodes(corpus, settings, monitor)
    spacing = settings.every or _spacing(corpus, chosen, teacher.config.chunk)
    every = dict.fromkeys(chosen, spacing)
    require_room(corpus, every)
    given = {"teacher": fingerprint(teacher.folder), "episodes": episodes_digest(corpus, chosen)}
    job = CloneJob(out, to_plain(settings) | given | {"every": spacing})
    facts = {"policy": str(out), "teacher": str(teacher.folder), "base": str(student.folder)}
    monitor.warn_each([*corpus.warnings, *student.warnings, *_differences(teacher, out)])
    if resume and (finished := job.finished()):
        monitor.info(f"{out} is already fitted.")
        return facts | finished

    recorded = read_every(corpus, every, workers)
    examples = teacher.relabel(recorded, [spacing] * len(chosen), settings.seed, device, monitor)
    del recorded
    lengths = [len(example) for example in examples]
    return facts | fit_and_export(
        job, student, corpus, examples, lengths, len(chosen), settings, device,
        resume=resume, overwrite=overwrite, monitor=monitor,
    )  # fmt: skip


def learned_from(policy: Path) -> list[Path]:
    """The datasets of the world model that a run's residual was trained in."""
    rounds, run = ImproveFolder(policy.parent), RunFolder(policy.parent)
    if rounds.exists() and (finished := rounds.finished_rounds()):
        last = rounds.round(finished[-1].number)
        run, world = last.train, last.world
    elif run.exists():
        world = run.path / str(run.read().settings.get("world"))
    else:
        raise OneiroError(f"{policy} lies in no run. {NAME_DATASETS.format(policy)}")
    if not world.is_dir():
        raise OneiroError(f"The world model {world} is gone. {NAME_DATASETS.format(policy)}")
    return [_found(world / root, policy) for root in read_latent_config(world).datasets]


def _found(dataset: Path, policy: Path) -> Path:
    """One that the run recorded has moved with the run."""
    run = ImproveFolder(policy.parent)
    inside = run.path.joinpath(*dataset.parts[-3:])  # As rounds/1/episodes.
    places = [dataset, inside] if run.exists() else [dataset]
    for place in places:
        if place.is_dir():
            return place
    raise OneiroError(f"The dataset {dataset} is gone. {NAME_DATASETS.format(policy)}")


def _spacing(corpus: Corpus, numbers: list[int], chunk: int) -> int:
    """Steps between the frames that are taken: a chunk, or as many chunks as memory asks for."""
    unit = math.lcm(chunk, *(dataset.observed_every for dataset in corpus.datasets))
    steps = sum(corpus.entries[number].length for number in numbers)
    # Rounding up can add one frame to each episode.
    room = max(1, MAX_FRAME_BYTES // (3 * corpus.spec.pixels) - len(numbers))
    return unit * math.ceil(steps / room / unit)


def _differences(teacher: Teacher, out: Path) -> list[str]:
    """What the residual did that the weights of its base cannot."""
    config, gives, warnings = teacher.config, teacher.student.config.chunk, []
    if gives > config.chunk:
        warnings.append(
            f"The residual ran only the first {config.chunk} of the {gives} actions in a chunk, "
            f"and {out} will give them all. Run only those, as with `oneiro eval --chunk "
            f"{config.chunk}`."
        )
    if config.residual and config.residual.limits:
        warnings.append(
            f"{out} will not have the residual's motion limits: nothing keeps its targets within "
            "the recorded range and speed. Set the robot's own limits before it moves, and put it "
            "to trials with `oneiro schedule` and `oneiro compare`."
        )
    return warnings
