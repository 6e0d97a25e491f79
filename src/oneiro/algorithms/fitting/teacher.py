"""A residual policy as the teacher of its own base. It labels recorded frames with its actions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from oneiro.backend.noise import RowNoise, derive_seed
from oneiro.core.errors import OneiroError
from oneiro.core.hub import local_folder
from oneiro.core.interfaces import Observation
from oneiro.core.interrupts import stop_if_asked
from oneiro.core.limits import MotionLimits
from oneiro.core.monitor import Monitor
from oneiro.core.residual import BaseRecord
from oneiro.core.spec import Spec
from oneiro.core.vla import VlaOptions
from oneiro.data.episode import Episode
from oneiro.evaluation.rounds import ImproveFolder
from oneiro.policies.base import PolicyCheckpoint
from oneiro.policies.config import PolicyConfig
from oneiro.policies.folders import own_config
from oneiro.policies.frozen import find_base
from oneiro.policies.loading import open_policy, require_log_probs
from oneiro.policies.residual.naming import named_base, recorded_place
from oneiro.policies.residual.policy import ResidualPolicy
from oneiro.runs.folder import RunFolder
from oneiro.wire.urls import is_url

KEEP_RESIDUAL = "keep the residual, which `oneiro export` and `oneiro serve policy` take as it is"


@dataclass(frozen=True)
class Teacher:
    residuals: dict[Path, PolicyConfig]
    """By folder. A residual may correct another, and the one nearest the base comes first."""
    base: PolicyCheckpoint
    """It gives all the actions that it plans, of which the teacher may run only the first."""
    student: PolicyCheckpoint
    """The same weights, which give only as many actions as the teacher runs, where they can."""

    @property
    def folder(self) -> Path:
        return next(reversed(self.residuals))

    @property
    def config(self) -> PolicyConfig:
        return self.residuals[self.folder]

    @property
    def limits(self) -> MotionLimits | None:
        return self.config.residual.limits if self.config.residual else None

    def relabel(
        self,
        episodes: Sequence[Episode],
        every: int,
        seed: int,
        device: torch.device,
        monitor: Monitor,
    ) -> list[Episode]:
        """One short episode for each frame: the chunk that the teacher would play from there.

        The `episodes` hold one frame in `every`. What was really played in them is not used.
        """
        base, spec = self.base.deploy(device), self.config.spec
        residuals = [
            ResidualPolicy(config, base, folder, device)
            for folder, config in self.residuals.items()
        ]
        examples = []
        with monitor.task("label", len(episodes)) as progress:
            for number, episode in enumerate(episodes):
                stop_if_asked()
                rows, states = np.arange(len(episode.frames)), episode.states[::every]
                seen = Observation(rows, episode.frames, states, (episode.instruction,) * len(rows))
                shown = seen.narrowed(spec, base.spec)
                noise = RowNoise(derive_seed(seed, "teacher", number), len(rows), device)
                chunks = base.act(shown, noise)
                for residual in residuals:
                    chunks = _corrected(residual, seen.narrowed(spec, residual.spec), chunks)
                examples += [
                    _one_call(episode.instruction, *parts)
                    for parts in zip(shown.frames, states, chunks, strict=True)
                ]
                progress(number + 1)
        return examples


def open_teacher(name: Path, options: VlaOptions) -> Teacher:
    """`name` is a residual, or the run that made one. No weights load, and no server is asked."""
    folder = _policy_in(name)
    config = own_config(folder)
    if not (config and config.residual):
        raise OneiroError(
            f"--teacher {name} is not a residual. Give the --out of `oneiro improve` or `oneiro "
            "train` with the residual method, or the policy in it."
        )
    top, residuals = config, dict[Path, PolicyConfig]()
    while config and config.residual:
        residuals = {folder: config} | residuals
        _require_local(config.residual.base, folder)
        record = find_base(config.residual.base, folder, config.spec, options).record
        folder = Path(record.policy)
        config = own_config(folder)
    base, student = _open_base(record, top.spec, top.chunk, name)
    scenes = tuple(sorted({*student.config.seen_scenes, *top.seen_scenes}))
    student = replace(student, config=replace(student.config, seen_scenes=scenes))
    return Teacher(residuals, base, student)


def _policy_in(name: Path) -> Path:
    rounds, run = ImproveFolder(name), RunFolder(name)
    if not (rounds.exists() or run.exists()):
        return local_folder(name)
    policy = rounds.policy if rounds.exists() else run.policy
    if not policy.exists():
        raise OneiroError(
            f"{name} has no policy to distil: it has not finished, or has shown none to be better. "
            f"`oneiro inspect {name}` says which."
        )
    return policy


def _require_local(base: BaseRecord, owner: Path) -> None:
    if is_url(named_base() or recorded_place(base, owner) or base.policy):
        raise OneiroError(
            f"The base policy of {owner} is behind a server, so Oneiro cannot change its weights. "
            f"Pass --base with the folder that was served, or {KEEP_RESIDUAL}."
        )


def _open_base(
    record: BaseRecord, robot: Spec, chunk: int, teacher: Path
) -> tuple[PolicyCheckpoint, PolicyCheckpoint]:
    """With its whole plan, and with only `chunk` actions."""
    folder, options = Path(record.policy), record.vla
    try:
        require_log_probs(folder)
        base = open_policy(folder, replace(options, chunk=options.horizon or options.chunk), robot)
        base.require_cloning_loss()
    except OneiroError as error:
        raise OneiroError(
            f"{teacher} cannot be distilled, because Oneiro cannot fine-tune its base. Instead, "
            f"{KEEP_RESIDUAL}.\n{error}"
        ) from None
    if options.horizon:  # A flow policy plans that far, however many actions it gives.
        return base, open_policy(folder, replace(options, chunk=chunk), robot)
    return base, base.shortened(chunk)


def _corrected(residual: ResidualPolicy, seen: Observation[Any], plans: np.ndarray) -> np.ndarray:
    """[B, horizon, D]. The actions that the residual never runs keep its last change.

    The student goes on planning those, and a jump before them would disturb the others.
    """
    head, tail = plans[:, : residual.chunk], plans[:, residual.chunk :]
    played = residual.correct(seen, head)
    return np.concatenate([played, residual.spec.action.nudged(tail, (played - head)[:, -1:])], 1)


def _one_call(instruction: str, frame: np.ndarray, state: np.ndarray, chunk: np.ndarray) -> Episode:
    success, violations = np.zeros(len(chunk), bool), np.zeros((len(chunk), 0), bool)
    return Episode(instruction, frame[None], state[None], chunk, success, violations)
