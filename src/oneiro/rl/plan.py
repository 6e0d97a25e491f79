"""Checking a run's inputs against each other and the run it resumes, before weights load."""

from __future__ import annotations

import platform
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from oneiro import __version__
from oneiro.backend.device import describe_device
from oneiro.backend.weights import CPU
from oneiro.core.errors import OneiroError
from oneiro.core.files import fingerprint
from oneiro.core.hub import local_folder
from oneiro.core.recipes import merged
from oneiro.core.records import differences, to_plain
from oneiro.core.spec import require_compatible
from oneiro.envs.registry import EnvKind, find_env
from oneiro.episodes.start_files import open_starts
from oneiro.episodes.starts import StartPool
from oneiro.policies.loading import read_policy_config
from oneiro.rl.settings import PATH_SETTINGS, TrainSettings
from oneiro.training.run_folder import RunFolder, RunRecord
from oneiro.world.classifiers import task_rows
from oneiro.world.imagination import require_reference_world, steps_per_call
from oneiro.world.loading import own_starts, read_world_config
from oneiro.world.tuned.linear import require_fp8

# These decide when a run stops and what it keeps, but never what it learns.
FREE_ON_RESUME = ("iterations", "hours", "patience", "checkpoint_every", "keep_checkpoints", "eval")


@dataclass(frozen=True)
class Plan:
    settings: TrainSettings
    policy: Path
    world: Path
    starts: StartPool
    steps: int
    """Actions that are run from each call of the policy."""
    real_env: EnvKind | None
    seen_scenes: tuple[str, ...]
    warnings: tuple[str, ...]

    def record(self, run: RunFolder, device: torch.device) -> RunRecord:
        paths = {"policy": self.policy, "world": self.world, "starts": self.starts.folder}
        return RunRecord(
            settings=to_plain(self.settings) | {k: str(run.portable(v)) for k, v in paths.items()},
            fingerprints={
                "policy": fingerprint(self.policy),
                "world": fingerprint(self.world),
                "starts": fingerprint(self.starts.folder, [self.starts.files]),
            },
            device=describe_device(device),
            versions={
                "oneiro": __version__,
                "torch": str(torch.__version__),
                "python": platform.python_version(),
            },
        )


def make_plan(settings: TrainSettings, device: torch.device = CPU) -> Plan:
    if settings.policy is None or settings.world is None:
        raise OneiroError("Give both --policy and --world, or a --recipe that names them.")
    policy, world_folder = read_policy_config(settings.policy), local_folder(settings.world)
    world = read_world_config(world_folder).with_sampling_steps(settings.sampling_steps)
    named_policy, named_world = f"The policy {settings.policy}", f"the world {settings.world}"
    require_compatible(policy.spec, named_policy, world.spec, named_world)
    steps = steps_per_call(policy.size.chunk, named_policy)

    if settings.reference:
        require_reference_world(world, named_world)
    if settings.fp8:
        require_fp8(world.dynamics, device)

    folder = settings.starts or own_starts(world_folder)
    starts = open_starts(folder, world.spec, f"The world {settings.world}", settings.reference)
    if world.judge == "frames_and_task":
        task_rows(world.instructions, starts.instructions(), f"{folder}")
    if not len(starts.initial):
        raise OneiroError(f"{folder} holds only keyframes. Add the starts of whole episodes.")
    if not settings.reference:
        starts.drop_keyframes_from(min(settings.horizon or world.max_steps, world.max_steps))
    if settings.keyframe_share and not len(starts.keyframes):
        raise OneiroError(
            f"{folder} holds no keyframes within the horizon. "
            "Mine some, or pass --keyframe-share 0."
        )
    seen = {*policy.seen_scenes, *world.seen_scenes, *starts.config.seen_scenes}

    real_env = find_env(settings.eval.env) if settings.eval.env else None
    if real_env:
        require_compatible(policy.spec, named_policy, real_env.spec, real_env.name)
    warnings = tuple(
        f"The distilled world {settings.world} falls short of its teacher: {shortfall}"
        for shortfall in (world.fidelity.shortfalls if world.fidelity else ())
    )
    resolved, seen_scenes = replace(settings, starts=folder), tuple(sorted(seen))
    return Plan(
        resolved, settings.policy, world_folder, starts, steps, real_env, seen_scenes, warnings
    )


def check_run_folder(
    run: RunFolder, plan: Plan, record: RunRecord, resume: bool, overwrite: bool
) -> None:
    if not run.exists():
        if run.contents() or run.path.is_file():
            taken = next(iter(run.contents()), run.path)
            raise OneiroError(f"{taken} exists and is not part of a run. Choose another --out.")
        return
    for path in (plan.policy, plan.world, plan.starts.folder):
        if any(path.resolve().is_relative_to(own.resolve()) for own in run.contents()):
            raise OneiroError(f"The input {path} would be overwritten. Choose another --out.")
    if resume:
        _require_same_run(run, record)
    elif not overwrite:
        raise OneiroError(
            f"{run.path} holds a run. Pass --resume to continue it, --overwrite to replace it, "
            "or another --out."
        )


def _require_same_run(run: RunFolder, record: RunRecord) -> None:
    def decisive(of: RunRecord) -> dict[str, object]:
        free = (*FREE_ON_RESUME, *PATH_SETTINGS)  # Inputs may move: their contents are compared.
        # A run from before a setting existed went by its default.
        settings = merged(to_plain(TrainSettings()), of.settings)
        return {key: value for key, value in settings.items() if key not in free} | of.fingerprints

    if changed := differences(decisive(run.read()), decisive(record)):
        raise OneiroError(
            f"{run.path} began with other settings or inputs ({'; '.join(changed)}). "
            "Leave those as they were, or start a new run with another --out."
        )
