"""Checking a recipe and sharing out its budget, before any real episode is spent."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from oneiro.backend.device import describe_device
from oneiro.core.budgets import ANY
from oneiro.core.errors import OneiroError
from oneiro.core.files import fingerprint
from oneiro.core.recipes import architecture_defaults, merged
from oneiro.core.records import differences, from_plain, to_plain
from oneiro.core.spec import require_compatible
from oneiro.envs.registry import EnvKind, find_env
from oneiro.episodes.corpus import Corpus
from oneiro.episodes.settings import KeyframeSettings
from oneiro.evaluation.promotion import promotion_level
from oneiro.evaluation.rounds import ImproveFolder, ImproveRecord
from oneiro.evaluation.safety import budgets_of_training, measurable_budgets
from oneiro.evaluation.settings import AuditSettings, EvalSettings
from oneiro.evaluation.statistics import paired_p_value
from oneiro.fitting.beginning import Beginning
from oneiro.fitting.settings import CloneSettings, WorldFitSettings
from oneiro.policies.loading import PolicyFiles, open_policy
from oneiro.policies.vla.lora import require_peft
from oneiro.rl.settings import TrainSettings
from oneiro.rollout.collect import check_collection
from oneiro.rollout.settings import MAX_EPISODES, CollectSettings
from oneiro.workflows.improve.settings import Loop, Recipe
from oneiro.world.config import WorldConfig
from oneiro.world.imagination import steps_per_call

T = TypeVar("T")

FEWEST_RECORDED = 10
DETOURS = 2
NO_BUDGETS: dict[str, Any] = {"safety_budget": None, "channel_budgets": []}
# What each round decides for its stages. A recipe may not, beside `seed` and `vla` anywhere.
DECIDED = {
    "collect": ("policy", "episodes", "limit"),
    "clone": ("init", "successes_only"),
    "train": ("policy", "world", "starts"),
    "eval": ("policy", "baseline", "safety_budget", "channel_budgets"),
}
# These may move, or change nothing that is learned.
FREE_ON_RESUME = {
    "": ("policy", "datasets"),
    "vla": ("tokenizer", "statistics"),
    "fit": ("init", "cache", "recompute", "videos"),
    "train": ("memory",),
}


@dataclass(frozen=True)
class StageSettings:
    collect: CollectSettings
    clone: CloneSettings
    fit: WorldFitSettings
    keyframes: KeyframeSettings
    audit: AuditSettings
    train: TrainSettings
    eval: EvalSettings


@dataclass(frozen=True)
class ImprovePlan:
    loop: Loop
    stages: StageSettings
    env: EnvKind
    policy: Path
    architecture: str
    recorded: tuple[int, ...]
    """Episodes that each round records."""
    inputs: dict[str, Any]

    @property
    def budgets(self) -> dict[str, float]:
        """Shares of episodes, whether the loop or its training was given them."""
        return budgets_of_training(to_plain(self.stages.train))

    def record(self, device: torch.device) -> ImproveRecord:
        settings = {f.name: to_plain(getattr(self.loop, f.name)) for f in fields(Loop)}
        for name, table in to_plain(self.stages).items():
            settings[name] = {key: table[key] for key in table if key not in _decided(name)}
        return ImproveRecord(settings, self.inputs, describe_device(device))

    def require_same(self, run: ImproveFolder, device: torch.device) -> None:
        now, earlier = self.record(device), run.read()
        # A run from before a setting existed goes on with its present value.
        # But one from before safety budgets had none.
        unbudgeted = merged(now.settings, NO_BUDGETS | {"train": NO_BUDGETS})
        before = _decisive(merged(unbudgeted, earlier.settings)) | earlier.inputs
        if changed := differences(before, _decisive(now.settings) | now.inputs):
            raise OneiroError(
                f"{run.path} began with other settings or inputs ({'; '.join(changed[:4])}). "
                "Leave those as they were, or start a new run with another --out."
            )


def plan_rounds(recipe: Recipe, source: object) -> ImprovePlan:
    if recipe.env is None or recipe.policy is None:
        raise OneiroError(f"{source} must name `env` and `policy`, or pass --env and --policy.")
    env = find_env(recipe.env)
    policy = open_policy(recipe.policy, recipe.vla, env.spec)
    named = f"The policy {recipe.policy}"
    require_compatible(policy.config.spec, named, env.spec, env.name)
    start = Beginning(Path(init)) if isinstance(init := recipe.fit.get("init"), str) else None
    stages = _stage_settings(recipe, source, policy, start)

    _check_budgets(recipe, stages.train, env)
    check_collection(env, stages.collect)
    recorded = env.spec.with_cameras(stages.collect.cameras, env.name)
    imagined = recorded.with_cameras(stages.fit.cameras, "The recording")
    require_compatible(policy.config.spec, named, imagined, "a world")
    if start is None:
        fit = stages.fit
        WorldConfig(imagined, env.max_steps, fit.codec, fit.dynamics, fit.sampler, fit.head)
    elif start.cameras:
        require_compatible(
            replace(start.config.spec, state=()), f"The world {init}", recorded, env.name
        )
    if policy.config.architecture == "openvla_oft" and stages.train.adapter_rank:
        require_peft()
    if stages.train.eval.env:
        find_env(stages.train.eval.env)

    inputs: dict[str, Any] = {
        "policy": fingerprint(policy.folder),
        "world": start and fingerprint(start.folder),
        "episodes": 0,
    }
    if recipe.datasets:
        corpus = Corpus(recipe.datasets, imagined.cameras)
        require_compatible(corpus.spec, corpus, env.spec, env.name)
        corpus.require_success_labels()
        inputs["episodes"] = len(corpus)
    shares = _shares(recipe, stages)
    return ImprovePlan(
        recipe, stages, env, policy.folder, policy.config.architecture, shares, inputs
    )


def _check_budgets(loop: Loop, train: TrainSettings, env: EnvKind) -> None:
    """What training would refuse only after a round's episodes had been spent."""
    if loop.budgets and train.safety.rule == "codeworld":
        raise OneiroError(
            "safety_budget is a share of episodes, which train.safety.rule codeworld does not "
            "keep. Leave one out."
        )
    if train.constrained:
        measurable_budgets(train.budgets or {ANY: 0}, env.spec.cost_channels, env.name)
    if train.budgets and train.safety.rule != "codeworld" and train.keyframe_share == 1:
        raise OneiroError("A safety budget needs whole episodes. Lower train.keyframe_share.")


def _decided(stage: str) -> tuple[str, ...]:
    return (*DECIDED.get(stage, ()), "seed", "vla")


def _decisive(settings: dict[str, Any]) -> dict[str, Any]:
    def without(table: dict[str, Any], name: str) -> dict[str, Any]:
        return {key: table[key] for key in table if key not in FREE_ON_RESUME.get(name, ())}

    kept = without(settings, "").items()
    return {key: without(value, key) if isinstance(value, dict) else value for key, value in kept}


def _stage_settings(
    recipe: Recipe, source: object, policy: PolicyFiles, start: Beginning | None
) -> StageSettings:
    def resolved(name: str, kind: type[T], defaults: dict[str, Any]) -> T:
        table = getattr(recipe, name)
        for key in sorted(table.keys() & _decided(name)):
            raise OneiroError(f"{source}: each round chooses '{name}.{key}' itself. Remove it.")
        return from_plain(kind, merged(defaults, table), f"{source}, in [{name}]")

    architecture, chunk = policy.config.architecture, policy.config.chunk
    cameras = (start and start.cameras) or recipe.fit.get("cameras") or policy.config.spec.cameras
    rank = recipe.fit.get("adapter_rank")
    begun = start.defaults(rank if isinstance(rank, int) else None) if start else {}
    fit = resolved("fit", WorldFitSettings, merged(to_plain(WorldFitSettings()), begun))
    train = resolved("train", TrainSettings, architecture_defaults(architecture, "train"))
    if recipe.safety_budget is not None:
        train = replace(train, safety_budget=recipe.safety_budget)
    train = replace(train, channel_budgets=recipe.channel_budgets or train.channel_budgets)
    fit = replace(
        fit,
        cameras=tuple(cameras),
        costs=fit.costs or train.constrained,
        state=fit.state or bool(policy.config.spec.state),
    )
    # A world can teach only the ways around a violation that its episodes have shown it.
    recording = {"policy": "", "cameras": cameras, "detours": DETOURS * train.constrained}
    trained_steps = steps_per_call(chunk, f"The policy {recipe.policy}")
    return StageSettings(
        resolved("collect", CollectSettings, recording),
        resolved(
            "clone", CloneSettings, architecture_defaults(architecture, "tune") | {"every": chunk}
        ),
        fit,
        resolved("keyframes", KeyframeSettings, {"cameras": cameras}),
        resolved("audit", AuditSettings, {"success": to_plain(train.success)}),
        train,
        resolved(
            "eval", EvalSettings, {"policy": "", "chunk": trained_steps, "repeat_unsafe": False}
        ),
    )


def _shares(loop: Loop, stages: StageSettings) -> tuple[int, ...]:
    judged, looks = stages.eval.episodes, stages.train.eval
    level = promotion_level(loop.rounds, bool(budgets_of_training(to_plain(stages.train))))
    if paired_p_value(judged, 0) >= level:
        raise OneiroError(
            f"eval.episodes is {judged}, with which no policy could ever be promoted. Raise it."
        )
    watched = looks.episodes * (1 + math.ceil(stages.train.iterations / looks.every))
    repeated = stages.eval.violation_videos if stages.eval.repeat_unsafe else 0
    measured = 2 * (judged + repeated) + (watched if looks.env else 0)
    share, extra = divmod(loop.budget - loop.rounds * measured, loop.rounds)
    if share < FEWEST_RECORDED:
        raise OneiroError(
            f"budget is {loop.budget}, but each of {loop.rounds} rounds measures {measured} "
            f"episodes and records at least {FEWEST_RECORDED}. Raise it above "
            f"{loop.rounds * (measured + FEWEST_RECORDED) - 1}, or lower rounds or eval.episodes."
        )
    if share >= MAX_EPISODES:
        raise OneiroError(f"A round records fewer than {MAX_EPISODES:,} episodes. Lower budget.")
    return tuple(share + (number < extra) for number in range(loop.rounds))
