"""Behaviour cloning, of the built-in policy, OpenVLA-OFT or pi0.5."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from oneiro.algorithms.fitting.clone_job import CloneJob
from oneiro.algorithms.fitting.imitation import imitate, read_every, require_room
from oneiro.algorithms.fitting.settings import CloneSettings
from oneiro.backend.weights import CPU
from oneiro.core.errors import NothingToLearnError, OneiroError
from oneiro.core.files import fingerprint, staged_folder
from oneiro.core.hub import local_folder
from oneiro.core.monitor import SILENT, Monitor
from oneiro.core.records import to_plain
from oneiro.core.spec import Spec, require_compatible
from oneiro.data.corpus import Corpus
from oneiro.data.dataset import Dataset
from oneiro.data.episode import Episode
from oneiro.policies.base import NewPolicy, PolicyCheckpoint, TrainablePolicy
from oneiro.policies.config import POLICY_FILE
from oneiro.policies.loading import create_policy, open_policy, require_log_probs
from oneiro.policies.papers import carry_papers
from oneiro.policies.registry import BUILT_IN
from oneiro.runs.resume import check_output_folder

ADAPTER_RANK = 32


def clone_policy(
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
    corpus, start = _plan(datasets, settings, monitor)
    check_output_folder(out, POLICY_FILE, overwrite, resume)
    chosen = choose_episodes(corpus, settings, monitor)
    every = {n: settings.every or _chunk_of(corpus.dataset_of(n), start) for n in chosen}
    require_room(corpus, every)
    # Inputs may move, so they are known by their contents.
    given = {
        "init": start and fingerprint(start.folder),
        "episodes": episodes_digest(corpus, chosen),
        "every": max(every.values()),
    }
    job = CloneJob(out, to_plain(settings) | given, resume, overwrite, monitor)
    if finished := job.finished():
        return {"policy": str(out)} | finished
    monitor.warn_each(corpus.warnings)
    if (start.config.spec if start else corpus.spec).action.assumed and not (resume and job.begun):
        corpus.require_known_actions("--actions")
    episodes = read_every(corpus, every, workers)
    return {"policy": str(out)} | fit_and_export(
        job, start, corpus, episodes, list(every.values()), len(chosen), settings, device
    )


def fit_and_export(
    job: CloneJob,
    start: PolicyCheckpoint | None,
    corpus: Corpus,
    episodes: list[Episode],
    every: Sequence[int],
    recorded: int,
    settings: CloneSettings,
    device: torch.device,
    check: Callable[[TrainablePolicy], dict[str, Any]] = lambda policy: {},
) -> dict[str, Any]:
    """The `episodes` were made of so many `recorded` ones, and each holds one frame in `every`.

    `check` may refuse the fitted policy before it is written, or give further facts to report.
    """
    monitor = job.monitor
    with staged_folder(job.out) as folder:
        torch.manual_seed(settings.seed)
        policy = _prepared(start, corpus, episodes, settings, folder, device)
        scenes = tuple(sorted({*policy.config.seen_scenes, *corpus.seen_scenes}))
        policy.config = replace(policy.config, seen_scenes=scenes)
        # Muon suits a new transformer. A trained one, or five demonstrations, want smaller steps.
        muon = policy.suits_muon and not start
        job.begin()
        summary = imitate(policy, episodes, every, settings, device, muon, monitor, job.checkpoint)
        checked = check(policy)
        policy.export(folder, monitor)
        if start:
            carry_papers(start.folder, folder)
        result = checked | {
            "episodes": recorded,
            "frames": sum(len(episode.frames) for episode in episodes),
            "steps": summary.steps,
            "seconds": summary.seconds,
        }
        job.leave_receipt(folder, result)
    job.discard()
    return result


def _plan(
    datasets: Sequence[Path], settings: CloneSettings, monitor: Monitor
) -> tuple[Corpus, PolicyCheckpoint | None]:
    if not datasets:
        raise OneiroError("Name at least one dataset. `oneiro collect` records one.")
    if not settings.init:
        cameras = settings.cameras or settings.vla.cameras or ()
        corpus = Corpus(datasets, cameras, settings.state, settings.every or 0)
        return corpus.seen_as(_stated(corpus.spec, settings)), None
    require_log_probs(local_folder(settings.init))
    robot = _stated(Dataset(datasets[0]).spec, settings)
    start = open_policy(settings.init, settings.vla, robot)
    if settings.architecture not in (BUILT_IN, start.config.architecture):
        raise OneiroError(
            f"--init {settings.init} is {start.config.architecture}. Leave out --architecture."
        )
    monitor.warn_each(start.warnings)
    needs = start.config.spec
    corpus = Corpus(datasets, needs.cameras, bool(needs.state), settings.every or 0)
    require_compatible(needs, f"The policy {settings.init}", corpus.spec, corpus)
    if needs.action.assumed:
        shown = corpus.spec.action
        if shown.rests_at_pose and not needs.action.rests_at_pose:
            targets = replace(needs.action, kinds=shown.kinds, rest=shown.rest, rests_at_pose=True)
            needs = replace(needs, action=targets)
        start = replace(start, config=replace(start.config, spec=_stated(needs, settings)))
    start.require_cloning_loss()
    return corpus, start


def _stated(spec: Spec, settings: CloneSettings) -> Spec:
    return replace(spec, action=spec.action.stated_as(settings.actions))


def _prepared(
    start: PolicyCheckpoint | None,
    corpus: Corpus,
    episodes: list[Episode],
    settings: CloneSettings,
    folder: Path,
    device: torch.device,
) -> TrainablePolicy:
    """The policy to train: `start`, or a new one whose files go into `folder`."""
    examples = {"actions": np.concatenate([episode.actions for episode in episodes])}
    if corpus.spec.state:
        examples["state"] = np.concatenate([episode.states for episode in episodes])
    if start:
        is_large = bool(start.footprint and start.footprint.is_large)
        if (rank := settings.adapter_rank) is None:
            rank = ADAPTER_RANK if is_large else 0
        start.require_trainable(rank)
        policy = start.load(device, whole=not rank)
        policy.recompute(is_large)
    else:
        texts = sorted({episode.instruction for episode in episodes})
        new = NewPolicy(
            corpus.spec, texts, examples, settings.vla, settings.vla_size, settings.size
        )
        policy, rank = create_policy(folder, settings.architecture, new).random_policy(CPU), 0
    policy.select_trainable(rank, whole=not rank)
    policy.fit_statistics(examples, new=not start)
    return policy.to(device)


def choose_episodes(corpus: Corpus, settings: CloneSettings, monitor: Monitor) -> list[int]:
    if not settings.successes_only:
        return list(range(len(corpus)))
    corpus.require_success_labels()
    episodes = corpus.stream(range(len(corpus)), frames=False)
    successes = [number for number, episode in enumerate(episodes) if episode.succeeded]
    if not successes:
        raise NothingToLearnError(f"{corpus} holds no success. Leave out --successes-only.")
    monitor.info(f"Cloning the {len(successes)} successes among {len(corpus)} episodes.")
    return successes


def _chunk_of(dataset: Dataset, start: PolicyCheckpoint | None) -> int:
    """That of the policy that played its episodes, or 1 if a person or a script did."""
    if not (origin := dataset.origin):
        return 1
    if not origin.chunk and start and origin.settings.get("policy") == start.fingerprint:
        return start.config.chunk
    return origin.chunk or origin.observed_every


def episodes_digest(corpus: Corpus, numbers: list[int]) -> str:
    digest = hashlib.sha256()
    for episode in corpus.stream(numbers, frames=False):
        digest.update(episode.instruction.encode() + episode.actions.tobytes())
    return digest.hexdigest()[:16]
