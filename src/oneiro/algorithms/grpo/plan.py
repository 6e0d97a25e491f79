"""Checking a run's inputs against each other, before weights load."""

from __future__ import annotations

import math
import platform
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from oneiro import __version__
from oneiro.algorithms.grpo.budgeting import Budgets, checked_budgets
from oneiro.algorithms.grpo.forecast import MemoryPlan, h100_seconds, plan_memory
from oneiro.algorithms.grpo.settings import MAY_CHANGE_ON_RESUME, BundlePaths, TrainSettings
from oneiro.backend.device import card_bytes, describe_device
from oneiro.core.errors import NothingToLearnError, OneiroError
from oneiro.core.files import fingerprint
from oneiro.core.hub import local_folder
from oneiro.core.records import to_plain
from oneiro.core.spec import require_compatible
from oneiro.data.starts import StartPool
from oneiro.envs.installed import home
from oneiro.envs.kind import EnvKind
from oneiro.envs.registry import find_env
from oneiro.evaluation.audits.evidence import read_evidence, stored_audit
from oneiro.integrations.codeworld.downloads import gather
from oneiro.integrations.codeworld.keyframe_store import KeyframeStore
from oneiro.integrations.initial_states import open_starts
from oneiro.policies.base import PolicyCheckpoint
from oneiro.policies.loading import require_log_probs
from oneiro.rollout.pairing import pair_with_world
from oneiro.runs.folder import RunFolder, RunRecord
from oneiro.training.ranks import Ranks
from oneiro.world_model.video.config import SuccessChoice, SuccessRule, WorldConfig
from oneiro.world_model.video.imagination import require_reference_world
from oneiro.world_model.video.loading import own_starts, read_world_config, require_known_tasks
from oneiro.world_model.video.tuned.linear import require_fp8


@dataclass(frozen=True)
class Plan:
    settings: TrainSettings
    policy: PolicyCheckpoint
    world: Path
    world_config: WorldConfig
    memory: MemoryPlan
    starts: StartPool
    steps: int
    """Actions that are run from each call of the policy."""
    real_env: EnvKind | None
    seen_scenes: tuple[str, ...]
    warnings: tuple[str, ...]
    budgets: Budgets

    @property
    def rule(self) -> SuccessRule:
        return self.settings.success.over(self.world_config.success)

    def forecast(self, ranks: Ranks) -> dict[str, Any]:
        settings, hours = self.settings, None
        if seconds := h100_seconds(self.policy.footprint, self.world_config, settings, self.memory):
            busiest = math.ceil(settings.grpo.groups / ranks.count)
            hours = seconds * busiest / settings.grpo.groups * settings.iterations / 3600
            hours = min(hours, settings.hours or hours)
        return {
            "settings": to_plain(settings),
            "ranks": ranks.count,
            "memory": to_plain(self.memory),
            "h100_hours": hours,
        }

    def check(self, run: RunFolder, record: RunRecord, resume: bool, overwrite: bool) -> None:
        inputs = self.policy.folder, self.world, self.starts.folder
        run.check(record, inputs, MAY_CHANGE_ON_RESUME, resume, overwrite)

    def record(self, run: RunFolder, device: torch.device) -> RunRecord:
        paths = {"policy": self.policy.folder, "world": self.world, "starts": self.starts.folder}
        return RunRecord(
            settings=to_plain(self.settings) | {k: str(run.portable(v)) for k, v in paths.items()},
            fingerprints={
                "policy": self.policy.fingerprint,
                "world": fingerprint(self.world),
                "starts": fingerprint(self.starts.folder, [self.starts.files]),
            }
            | self.policy.further_fingerprints(),
            device=describe_device(device),
            versions={
                "oneiro": __version__,
                "torch": str(torch.__version__),
                "python": platform.python_version(),
            },
        )


def make_plan(settings: TrainSettings, ranks: Ranks) -> Plan:
    settings = _gathered(settings)
    if settings.policy is None or settings.world is None:
        raise OneiroError("Give both --policy and --world, or a --recipe that names them.")
    require_log_probs(local_folder(settings.policy))
    world_folder, device = local_folder(settings.world), ranks.device
    world = read_world_config(world_folder).with_sampling_steps(settings.sampling_steps)
    named_policy, named_world = f"The policy {settings.policy}", f"the world {settings.world}"
    files, steps, mistimed = pair_with_world(settings.policy, settings.vla, world, named_world)
    policy, rule = files.config, settings.success.over(world.success)
    success, vla = SuccessChoice(rule.frames, rule.threshold), files.resolved_options(settings.vla)
    settings = replace(settings, success=success, vla=vla)
    files.require_trainable(settings.adapter_rank)
    memory = plan_memory(files.footprint, world, settings, card_bytes(device), ranks.count)

    if settings.reference:
        require_reference_world(world, named_world)
        if world.reference != "wovr":
            raise OneiroError(
                f"--reference trains by WoVR's rules, and {named_world} is CodeWorld-Safe's. "
                "Pass --safety.rule codeworld for its own."
            )
    if settings.fp8:
        require_fp8(world.dynamics, device)

    folder = settings.starts or own_starts(world_folder)
    starts = open_starts(folder, world.spec, f"The world {settings.world}", settings.reference)
    require_known_tasks(world, starts)
    if not len(starts.initial):
        raise OneiroError(f"{folder} holds only keyframes. Add whole episodes' initial states.")
    if not settings.borrows_rules:
        starts.drop_keyframes_from(world.frames_within(settings.horizon))
    if settings.even_starts:
        keyframes = len(starts.keyframes)
        settings = replace(settings, keyframe_share=keyframes / (keyframes + len(starts.initial)))
    if settings.safety.rule == "codeworld" and isinstance(starts, KeyframeStore):
        settings = replace(settings, keyframe_share=settings.keyframe_share or 1.0)
    if settings.keyframe_share and not len(starts.keyframes):
        raise NothingToLearnError(
            f"{folder} holds no keyframes within the horizon. "
            "Mine some, or pass --keyframe-share 0."
        )
    seen = {*policy.seen_scenes, *world.seen_scenes, *starts.config.seen_scenes}

    real_env = find_env(settings.eval.env) if settings.eval.env else None
    if real_env:
        require_compatible(policy.spec, named_policy, real_env.spec, real_env.name)
    warnings = tuple(files.warnings) + tuple(
        f"The distilled world {settings.world} falls short of its teacher: {shortfall}"
        for shortfall in (world.fidelity.shortfalls if world.fidelity else ())
    )
    warnings += mistimed + _audit_warnings(world_folder, settings, rule)
    budgets = checked_budgets(settings, world, world_folder)
    return Plan(
        replace(settings, starts=folder), files, world_folder, world, memory, starts, steps,
        real_env, tuple(sorted(seen)), warnings + budgets.warnings, budgets,
    )  # fmt: skip


def _gathered(settings: TrainSettings) -> TrainSettings:
    """Downloads that lie apart become one folder, which is the world model from here on."""
    apart = settings.bundle
    if settings.world is None or apart == BundlePaths():
        return settings
    folder = gather(local_folder(settings.world), apart.vae, apart.data, home() / "bundles")
    return replace(settings, world=folder, bundle=BundlePaths())


def _audit_warnings(world: Path, settings: TrainSettings, rule: SuccessRule) -> tuple[str, ...]:
    evidence = read_evidence(world)
    if faults := evidence.faults(rule):
        failure = f"The world {settings.world} failed its audit. {' '.join(faults)}"
        if not settings.ignore_audit:
            raise OneiroError(
                f"{failure} A policy would improve only in imagination. Refit the world with more "
                "episodes, or pass --ignore-audit."
            )
        return (failure,)
    if not (evidence.is_settled or stored_audit(world)):
        return (
            f"The world {settings.world} has not been audited on enough episodes, so nothing shows "
            f"that what it imagines is true. Run `oneiro audit {settings.world} DATASET`.",
        )
    return ()
