"""`fit policy --teacher`: distilling a residual into the weights of its base."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from oneiro.algorithms.fitting.clone_job import CloneJob
from oneiro.algorithms.fitting.cloning import choose_episodes, episodes_digest, fit_and_export
from oneiro.algorithms.fitting.imitation import MAX_FRAME_BYTES, read_every, require_room
from oneiro.algorithms.fitting.settings import CloneSettings
from oneiro.algorithms.fitting.teacher import Teacher
from oneiro.backend.noise import RowNoise
from oneiro.core.errors import OneiroError
from oneiro.core.files import fingerprint
from oneiro.core.interfaces import Observation
from oneiro.core.monitor import SILENT, Monitor
from oneiro.core.records import to_plain
from oneiro.core.spec import require_compatible
from oneiro.data.corpus import Corpus
from oneiro.data.episode import Episode
from oneiro.evaluation.comparison.actions import LARGEST_TUNED_CHANGE, action_change
from oneiro.evaluation.rounds import ImproveFolder
from oneiro.policies.base import TrainablePolicy
from oneiro.policies.config import POLICY_FILE
from oneiro.runs.folder import RunFolder
from oneiro.runs.resume import check_output_folder
from oneiro.world_model.latent.config import read_latent_config

NAME_DATASETS = "Name the recorded episodes: `oneiro fit policy DATASET... --teacher {}`."
COMPARED_FRAMES, FRAMES_PER_CALL = 64, 4


def distil_residual(
    teacher: Teacher,
    datasets: Sequence[Path],
    settings: CloneSettings,
    out: Path,
    device: torch.device,
    *,
    largest_change: float | None = None,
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
    identity = to_plain(settings) | given | {"every": spacing}
    job = CloneJob(out, identity, resume, overwrite, monitor)
    facts = {"policy": str(out), "teacher": str(teacher.folder), "base": str(student.folder)}
    monitor.warn_each([*corpus.warnings, *student.warnings, *_differences(teacher, out)])
    if finished := job.finished():
        return facts | finished

    recorded = read_every(corpus, every, workers)
    examples = teacher.relabel(recorded, spacing, settings.seed, device, monitor)
    del recorded
    lengths = [len(example) for example in examples]
    compared = _sample(examples)
    old = _actions(student.deploy(device), compared)
    most = LARGEST_TUNED_CHANGE if largest_change is None else largest_change

    def check(policy: TrainablePolicy) -> dict[str, Any]:
        change = action_change(old, _actions(policy.eval(), compared), spec.action, teacher.limits)
        if change.bounds > most:
            raise OneiroError(
                f"{change}, and the limit is {most * change.unit:.3g}. So {out} was not written. "
                "Fit again with a lower --rate or more --steps. To keep this fit all the same, "
                f"repeat the command with a --largest-change above {change.bounds:.2f}."
            )
        monitor.info(f"{change}, of the {most * change.unit:.3g} allowed. The rest change less.")
        return {"change": change.bounds}

    return facts | fit_and_export(
        job, student, corpus, examples, lengths, len(chosen), settings, device, check
    )


def learned_from(policy: Path) -> list[Path]:
    """The datasets of the world model that a run's residual was trained in."""
    rounds, run = ImproveFolder(policy.parent), RunFolder(policy.parent)
    if rounds.exists() and (finished := rounds.finished_rounds()):
        world = rounds.round(finished[-1].number).world
    elif run.exists():
        world = run.path / str(run.read().settings.get("world"))
    else:
        raise OneiroError(f"{policy} lies in no run. {NAME_DATASETS.format(policy)}")
    if not world.is_dir():
        raise OneiroError(f"The world model {world} is gone. {NAME_DATASETS.format(policy)}")
    return [_locate(world / root, policy) for root in read_latent_config(world).datasets]


def _locate(dataset: Path, policy: Path) -> Path:
    """One that the run recorded has moved with the run."""
    run = ImproveFolder(policy.parent)
    inside = run.path.joinpath(*dataset.parts[-3:])  # As rounds/1/episodes.
    if dataset.is_dir():
        return dataset
    if run.exists() and inside.is_dir():
        return inside
    raise OneiroError(f"The dataset {dataset} is gone. {NAME_DATASETS.format(policy)}")


def _spacing(corpus: Corpus, numbers: list[int], chunk: int) -> int:
    """Steps between the frames that are taken: a chunk, or as many chunks as memory asks for."""
    unit = math.lcm(chunk, *(dataset.observed_every for dataset in corpus.datasets))
    steps = sum(corpus.entries[number].length for number in numbers)
    # Rounding up can add one frame to each episode.
    room = max(1, MAX_FRAME_BYTES // (3 * corpus.spec.pixels) - len(numbers))
    return unit * math.ceil(steps / room / unit)


def _sample(examples: list[Episode]) -> list[Episode]:
    numbers = np.random.default_rng(0).permutation(len(examples))[:COMPARED_FRAMES]
    return [examples[number] for number in numbers]


def _actions(policy: TrainablePolicy, examples: list[Episode]) -> np.ndarray:
    """[N, chunk, D]. Every policy starts from the same noise."""
    chunks = []
    for first in range(0, len(examples), FRAMES_PER_CALL):
        part = examples[first : first + FRAMES_PER_CALL]
        frames = np.concatenate([example.frames for example in part])
        state = np.concatenate([example.states for example in part]) if policy.spec.state else None
        instructions = tuple(example.instruction for example in part)
        seen = Observation(np.arange(len(part)), frames, state, instructions)
        chunks.append(policy.act(seen, RowNoise(first, len(part), policy.device)))
    return np.concatenate(chunks)


def _differences(teacher: Teacher, out: Path) -> list[str]:
    """What the residual did that the weights of its base cannot."""
    config, gives, warnings = teacher.config, teacher.student.config.chunk, []
    if gives > config.chunk:
        warnings.append(
            f"The residual ran only the first {config.chunk} of the {gives} actions in a chunk, "
            f"and {out} will give them all. Run only those, as with `oneiro eval --chunk "
            f"{config.chunk}`."
        )
    if teacher.limits:
        warnings.append(
            f"{out} will not have the residual's motion limits: nothing keeps its targets within "
            "the recorded range and speed. Set the robot's own limits before it moves, and put it "
            "to trials with `oneiro schedule` and `oneiro compare`."
        )
    return warnings
