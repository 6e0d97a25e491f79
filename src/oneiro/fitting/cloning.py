"""Behaviour cloning, of the built-in policy, OpenVLA-OFT or pi0.5."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from oneiro.core.errors import NothingToLearnError, OneiroError
from oneiro.core.files import fingerprint, staged_folder
from oneiro.core.hub import local_folder
from oneiro.core.monitor import SILENT, Monitor
from oneiro.core.records import to_plain
from oneiro.core.spec import Spec, require_compatible
from oneiro.episodes.corpus import Corpus
from oneiro.episodes.dataset import Dataset
from oneiro.episodes.episode import Episode
from oneiro.fitting.clone_job import CloneJob
from oneiro.fitting.imitation import imitate, read_every, require_room
from oneiro.fitting.material import successes_in
from oneiro.fitting.settings import CloneSettings
from oneiro.policies.config import POLICY_FILE, PolicyConfig
from oneiro.policies.creating import create_policy
from oneiro.policies.export import write_changed, write_new
from oneiro.policies.inventory import require_tokens
from oneiro.policies.loading import AnyPolicy, PolicyFiles, open_policy
from oneiro.policies.mini import MiniPolicy
from oneiro.policies.vla.lora import require_rank
from oneiro.policies.vla.policy import VlaPolicy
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
    is_mini = (start.config.architecture if start else settings.architecture) == "mini"
    if start and start.plugin:
        start.plugin.require_loss()
    check_output_folder(out, POLICY_FILE, overwrite, resume)
    chosen = _choose_episodes(corpus, settings, monitor)
    every = {n: settings.every or _chunk_of(corpus.dataset_of(n), start) for n in chosen}
    require_room(corpus, every)
    # Inputs may move, so they are known by their contents.
    given: dict[str, object] = {
        "init": start and fingerprint(start.folder),
        "episodes": _digest(corpus, chosen),
    }
    given["every"] = max(every.values())
    job = CloneJob(out, to_plain(settings) | given)
    if resume and (finished := job.finished()):
        monitor.info(f"{out} is already fitted.")
        return {"policy": str(out)} | finished
    for warning in corpus.warnings:
        monitor.warn(warning)
    if (start.config.spec if start else corpus.spec).action.assumed and not (resume and job.begun):
        corpus.require_known_actions("--actions")
    episodes = read_every(corpus, every, workers)

    with staged_folder(out) as folder:
        torch.manual_seed(settings.seed)
        policy = (
            _continued(start, settings, device)
            if start
            else _new(corpus, episodes, settings, folder)
        )
        if isinstance(policy, MiniPolicy):
            policy.adopt_actions(np.concatenate([e.actions for e in episodes]), new=not start)
        policy.to(device)
        scenes = tuple(sorted({*policy.config.seen_scenes, *corpus.seen_scenes}))
        policy.config = replace(policy.config, seen_scenes=scenes)
        # Muon suits a new transformer. A trained one, or five demonstrations, want smaller steps.
        muon = not is_mini and not start
        job.begin(resume, overwrite, monitor)
        summary = imitate(
            policy, episodes, list(every.values()), settings, device, muon, monitor, job.checkpoint
        )
        _write(policy, folder, not start, monitor)
        result = {
            "episodes": len(episodes),
            "frames": sum(len(episode.frames) for episode in episodes),
            "steps": summary.steps,
            "seconds": summary.seconds,
        }
        if resume:
            job.leave_receipt(folder, result)
    job.discard()
    return {"policy": str(out)} | result


def _plan(
    datasets: Sequence[Path], settings: CloneSettings, monitor: Monitor
) -> tuple[Corpus, PolicyFiles | None]:
    if not settings.init:
        cameras = settings.cameras or settings.vla.cameras or ()
        corpus = Corpus(datasets, cameras, settings.state, settings.every or 0)
        corpus = corpus.seen_as(_stated(corpus.spec, settings))
        return corpus, None
    require_tokens(local_folder(settings.init))
    robot = _stated(Dataset(datasets[0]).spec, settings)
    start = open_policy(settings.init, settings.vla, robot)
    if settings.architecture not in ("mini", start.config.architecture):
        raise OneiroError(
            f"--init {settings.init} is {start.config.architecture}. Leave out --architecture."
        )
    for warning in start.warnings:
        monitor.warn(warning)
    needs = start.config.spec
    corpus = Corpus(datasets, needs.cameras, bool(needs.state), settings.every or 0)
    require_compatible(needs, f"The policy {settings.init}", corpus.spec, corpus)
    if needs.action.assumed:
        shown = corpus.spec.action
        if shown.rests_at_pose and not needs.action.rests_at_pose:
            targets = replace(needs.action, kinds=shown.kinds, rest=shown.rest, rests_at_pose=True)
            needs = replace(needs, action=targets)
        start = replace(start, config=replace(start.config, spec=_stated(needs, settings)))
    return corpus, start


def _stated(spec: Spec, settings: CloneSettings) -> Spec:
    return replace(spec, action=spec.action.stated_as(settings.actions))


def _new(
    corpus: Corpus, episodes: list[Episode], settings: CloneSettings, folder: Path
) -> AnyPolicy:
    seen = {"actions": np.concatenate([episode.actions for episode in episodes])}
    if corpus.spec.state:
        seen["state"] = np.concatenate([episode.states for episode in episodes])
    if settings.architecture == "mini":
        mini = MiniPolicy(PolicyConfig("mini", corpus.spec, settings.size))
        if "state" in seen:
            mini.adopt_states(torch.from_numpy(seen["state"]))
        return mini
    instructions = sorted({episode.instruction for episode in episodes})
    chosen = settings.architecture, settings.vla_size, settings.vla
    files = create_policy(folder, *chosen, corpus.spec, instructions, seen)
    assert files.blueprint is not None
    policy = files.blueprint.make(files.config)
    policy.choose_learners(0, whole=True)
    return policy


def _continued(start: PolicyFiles, settings: CloneSettings, device: torch.device) -> AnyPolicy:
    large = bool(start.blueprint and start.blueprint.is_large)
    rank = ADAPTER_RANK * large if settings.adapter_rank is None else settings.adapter_rank
    require_rank(start.changes(), rank, start.folder)
    policy = start.load(device, whole=not rank)
    if isinstance(policy, VlaPolicy):
        policy.choose_learners(rank, whole=not rank)
        policy.recompute(large)
    return policy


def _write(policy: AnyPolicy, folder: Path, new: bool, monitor: Monitor) -> None:
    if not isinstance(policy, VlaPolicy):
        policy.save(folder)
    elif new:
        write_new(policy.blueprint, policy.config, policy.network.state_dict())
    else:
        changes = {name: weight.detach().cpu() for name, weight in policy.changes().items()}
        write_changed(policy.blueprint, policy.config, changes, folder, monitor=monitor)


def _choose_episodes(corpus: Corpus, settings: CloneSettings, monitor: Monitor) -> list[int]:
    numbers = list(range(len(corpus)))
    if settings.successes_only:
        corpus.require_success_labels()
        numbers = successes_in(corpus)
        if not numbers:
            raise NothingToLearnError(f"{corpus} holds no success. Leave out --successes-only.")
        monitor.info(f"Cloning the {len(numbers)} successes among {len(corpus)} episodes.")
    return numbers


def _chunk_of(dataset: Dataset, start: PolicyFiles | None) -> int:
    """That of the policy that played its episodes, or 1 if a person or a script did."""
    if not (origin := dataset.origin):
        return 1
    if not origin.chunk and start and origin.settings.get("policy") == start.fingerprint:
        return start.config.chunk
    return origin.chunk or origin.observed_every


def _digest(corpus: Corpus, numbers: list[int]) -> str:
    digest = hashlib.sha256()
    for episode in corpus.stream(numbers, frames=False):
        digest.update(episode.instruction.encode() + episode.actions.tobytes())
    return digest.hexdigest()[:16]
