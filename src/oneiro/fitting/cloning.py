"""Behaviour cloning, of the built-in policy, OpenVLA-OFT or pi0.5."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oneiro.core.errors import NothingToLearnError, OneiroError
from oneiro.core.files import check_output_folder, fingerprint, staged_folder
from oneiro.core.monitor import SILENT, Monitor
from oneiro.core.records import to_plain
from oneiro.core.spec import Spec, require_compatible
from oneiro.episodes.corpus import Corpus
from oneiro.episodes.episode import Episode
from oneiro.episodes.proposal import warn_of_absolute_actions
from oneiro.fitting.clone_job import CloneJob
from oneiro.fitting.settings import CloneSettings
from oneiro.policies.config import POLICY_FILE, POLICY_WEIGHTS, PolicyConfig
from oneiro.policies.creating import create_policy
from oneiro.policies.export import write_changed, write_new, written_names
from oneiro.policies.loading import AnyPolicy, PolicyFiles, open_policy
from oneiro.policies.mini import MiniPolicy
from oneiro.policies.plugins.policy import PluginPolicy
from oneiro.policies.plugins.saved import replaceable_names
from oneiro.policies.vla.lora import require_rank
from oneiro.policies.vla.policy import VlaPolicy
from oneiro.training.fit_loop import BatchLoss, FitSummary, Schedule, Setup, fit_what_fits

MAX_FRAME_BYTES = 8 * 2**30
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
        names = replaceable_names(out)
    elif is_mini:
        names = POLICY_FILE, POLICY_WEIGHTS
    else:
        names = written_names(start.blueprint if start else None)
    check_output_folder(out, names, overwrite or resume)
    chosen = _choose_episodes(corpus, settings, monitor)
    # Inputs may move, so they are known by their contents.
    given = {"init": start and fingerprint(start.folder), "episodes": _digest(corpus, chosen)}
    job = CloneJob(out, to_plain(settings) | given)
    if resume and (finished := job.finished()):
        monitor.info(f"{out} is already fitted.")
        return {"policy": str(out)} | finished
    steps = {number: range(0, corpus.entries[number].length, settings.every) for number in chosen}
    episodes = [
        replace(episode, frames=np.ascontiguousarray(_taken_frames(episode, settings.every)))
        for episode in corpus.stream(chosen, workers=workers, steps=steps)
    ]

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
        summary = imitate(policy, episodes, settings, device, muon, monitor, job.checkpoint)
        _write(policy, folder, new=not start)
        result = {
            "episodes": len(episodes),
            "frames": sum(-(-len(episode) // settings.every) for episode in episodes),
            "steps": summary.steps,
            "seconds": summary.seconds,
        }
        if resume:
            job.leave_receipt(folder, result)
    job.discard()
    return {"policy": str(out)} | result


def imitate(
    policy: AnyPolicy,
    episodes: list[Episode],
    settings: CloneSettings,
    device: torch.device,
    muon: bool = False,
    monitor: Monitor = SILENT,
    checkpoint: Path | None = None,
) -> FitSummary:
    loss = partial(_loss, policy, _examples(episodes, policy, settings.every, device), settings)
    schedule = Schedule(settings.steps, settings.rate, muon=muon)
    # A plug-in's loss may wait for the GPU.
    setup = Setup(checkpoint, graphed=not isinstance(policy, PluginPolicy))
    return fit_what_fits("policy", policy, loss, settings.batch, schedule, monitor, setup)[0]


def _plan(
    datasets: Sequence[Path], settings: CloneSettings, monitor: Monitor
) -> tuple[Corpus, PolicyFiles | None]:
    if not settings.init:
        corpus = Corpus(datasets, settings.cameras or settings.vla.cameras or (), settings.state)
        corpus = corpus.seen_as(_stated(corpus.spec, settings))
        warn_of_absolute_actions(corpus, "--actions", monitor)
        return corpus, None
    robot = _stated(Corpus(datasets[:1], ()).datasets[0].spec, settings)
    start = open_policy(settings.init, settings.vla, robot)
    if settings.architecture not in ("mini", start.config.architecture):
        raise OneiroError(
            f"--init {settings.init} is {start.config.architecture}. Leave out --architecture."
        )
    for warning in start.warnings:
        monitor.warn(warning)
    needs = start.config.spec
    corpus = Corpus(datasets, needs.cameras, bool(needs.state))
    require_compatible(needs, f"The policy {settings.init}", corpus.spec, corpus)
    if needs.action.assumed:
        stated = replace(start.config, spec=_stated(needs, settings))
        start = replace(start, config=stated)
        warn_of_absolute_actions(corpus.seen_as(stated.spec), "--actions", monitor)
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


def _write(policy: AnyPolicy, folder: Path, new: bool) -> None:
    if not isinstance(policy, VlaPolicy):
        policy.save(folder)
    elif new:
        write_new(policy.blueprint, policy.config, policy.network.state_dict())
    else:
        changes = {name: weight.detach().cpu() for name, weight in policy.changes().items()}
        write_changed(policy.blueprint, policy.config, changes, folder)


def _choose_episodes(corpus: Corpus, settings: CloneSettings, monitor: Monitor) -> list[int]:
    numbers = list(range(len(corpus)))
    if settings.successes_only:
        corpus.require_success_labels()
        outcomes = corpus.stream(numbers, frames=False)
        numbers = [number for number, episode in enumerate(outcomes) if episode.succeeded]
        if not numbers:
            raise NothingToLearnError(f"{corpus} holds no success. Leave out --successes-only.")
        monitor.info(f"Cloning the {len(numbers)} successes among {len(corpus)} episodes.")
    frames = sum(-(-corpus.entries[number].length // settings.every) for number in numbers)
    if frames * corpus.spec.pixels * 3 > MAX_FRAME_BYTES:
        raise OneiroError(
            f"{corpus} decodes to more than the {MAX_FRAME_BYTES >> 30} GiB that cloning keeps in "
            "memory. Raise --every, or use fewer episodes or fewer --cameras."
        )
    return numbers


def _digest(corpus: Corpus, numbers: list[int]) -> str:
    digest = hashlib.sha256()
    for episode in corpus.stream(numbers, frames=False):
        digest.update(episode.instruction.encode() + episode.actions.tobytes())
    return digest.hexdigest()[:16]


def _taken_frames(episode: Episode, every: int) -> np.ndarray:
    """To save memory, an episode may hold only these already."""
    return episode.frames[:: every if len(episode.frames) == len(episode) else 1]


def _examples(
    episodes: list[Episode], policy: AnyPolicy, every: int, device: torch.device
) -> dict[str, Tensor]:
    """For each frame taken, the policy's inputs and its targets for the actions that followed."""
    action, horizon = policy.spec.action, policy.horizon
    taken = [(episode, np.arange(0, len(episode), every)) for episode in episodes]
    following = [
        action.pad(e.actions, len(e) + horizon)[steps[:, None] + np.arange(horizon)]
        for e, steps in taken
    ]
    instructions = [episode.instruction for episode, steps in taken for _ in steps]
    states = np.concatenate([e.states[::every] for e in episodes]) if policy.spec.state else None
    examples = policy.trimmed(policy.read(instructions, states))
    examples["frames"] = torch.from_numpy(
        np.concatenate([_taken_frames(e, every) for e in episodes])
    )
    examples["targets"] = policy.targets(np.concatenate(following))
    return {name: values.to(device) for name, values in examples.items()}


def _loss(
    policy: AnyPolicy, examples: dict[str, Tensor], settings: CloneSettings, batch: int
) -> BatchLoss:
    def loss(done: Tensor) -> Tensor:
        rows = torch.randint(len(examples["frames"]), (batch,), device=done.device)
        inputs = {name: values.index_select(0, rows) for name, values in examples.items()}
        frames = _shift(inputs["frames"], settings.shift).float()
        inputs["frames"] = frames.add_(torch.randn_like(frames), alpha=settings.pixel_noise)
        targets = inputs.pop("targets")
        return policy.cloning_loss(inputs, targets)

    return loss


def _shift(frames: Tensor, limit: int) -> Tensor:
    """Move each [V, H, W, 3] example's pictures by a random offset, repeating their edges."""
    images, device = frames.flatten(0, 1), frames.device
    rows, columns = (
        torch.arange(side, device=device)
        .add(torch.randint(-limit, limit + 1, (len(images), 1), device=device))
        .clamp(0, side - 1)
        for side in images.shape[1:3]
    )
    # One axis at a time, which a CPU does several times faster than both at once.
    lines = rows + images.shape[1] * torch.arange(len(images), device=device)[:, None]
    moved = images.flatten(0, 1).index_select(0, lines.flatten()).view(images.shape).flatten(2)
    levels = (3 * columns[:, :, None] + torch.arange(3, device=device)).flatten(1)
    return moved.gather(2, levels[:, None].expand_as(moved)).view(frames.shape)
