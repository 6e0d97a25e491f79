"""Each stage's settings: its command's defaults, under the recipe's table."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from oneiro.core.errors import OneiroError
from oneiro.core.recipes import architecture_defaults, merged
from oneiro.core.records import from_plain, to_plain
from oneiro.envs.registry import EnvKind
from oneiro.episodes.settings import KeyframeSettings
from oneiro.evaluation.settings import AuditSettings, EvalSettings
from oneiro.fitting.beginning import Beginning
from oneiro.fitting.settings import CloneSettings, CoachSettings, DistillSettings, WorldFitSettings
from oneiro.policies.loading import PolicyFiles
from oneiro.rl.settings import TrainSettings
from oneiro.rollout.actors import EXPERT
from oneiro.rollout.settings import CollectSettings
from oneiro.workflows.improve.settings import FinalSettings, Recipe
from oneiro.workflows.improve.worlds import tied_cameras

T = TypeVar("T")

DETOURS = 2
# What each round decides for its stages. A recipe may not, beside `seed` and `vla` anywhere.
DECIDED = {
    "collect": ("policy", "episodes", "limit"),
    "clone": ("init", "successes_only"),
    "fit": ("match_policy",),
    "distill": ("policy", "starts"),
    "train": ("policy", "world", "starts"),
    "eval": ("policy", "baseline", "safety_budget", "channel_budgets"),
    "demonstrations": ("limit",),
    "baseline": ("init", "architecture"),
    "final": ("policy", "baseline", "safety_budget", "channel_budgets"),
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
    distill: DistillSettings | None = None
    demonstrations: CollectSettings | None = None
    baseline: CloneSettings | None = None
    final: FinalSettings | None = None
    coach: CoachSettings | None = None


def decided(stage: str) -> tuple[str, ...]:
    return (*DECIDED.get(stage, ()), "seed", "vla")


def _resolved(
    recipe: Recipe, source: object, name: str, kind: type[T], defaults: dict[str, Any]
) -> T:
    table = getattr(recipe, name)
    for key in sorted(table.keys() & decided(name)):
        raise OneiroError(f"{source}: each round chooses '{name}.{key}' itself. Remove it.")
    return from_plain(kind, merged(defaults, table), f"{source}, in [{name}]")


def baseline_settings(recipe: Recipe, source: object) -> CloneSettings | None:
    """A policy that is given takes its place."""
    if recipe.policy or recipe.baseline is None:
        return None
    if recipe.demonstrations is None and not recipe.datasets:
        raise OneiroError(f"{source}: [baseline] needs [demonstrations] or `datasets` to clone.")
    return _resolved(recipe, source, "baseline", CloneSettings, {"successes_only": True})


def fit_settings(
    recipe: Recipe, source: object, policy: PolicyFiles, start: Beginning | None, env: EnvKind
) -> WorldFitSettings:
    rank, needs = recipe.fit.get("adapter_rank"), policy.config.spec
    begun = start.defaults(rank if isinstance(rank, int) else None) if start else {}
    defaults = merged(to_plain(WorldFitSettings()), begun)
    fit = _resolved(recipe, source, "fit", WorldFitSettings, defaults)
    cameras = tied_cameras(fit, start, env) or fit.cameras or needs.cameras
    return replace(fit, cameras=tuple(cameras), state=fit.state or bool(needs.state))


def stage_settings(
    recipe: Recipe,
    source: object,
    policy: PolicyFiles,
    fit: WorldFitSettings,
    steps: int,
    robot_steps: int | None,
    baseline: CloneSettings | None,
) -> StageSettings:
    resolved, cameras = partial(_resolved, recipe, source), fit.cameras
    architecture = policy.config.architecture
    train = resolved("train", TrainSettings, architecture_defaults(architecture, "train"))
    if recipe.safety_budget is not None:
        train = replace(train, safety_budget=recipe.safety_budget)
    train = replace(train, channel_budgets=recipe.channel_budgets or train.channel_budgets)
    fit = replace(fit, costs=fit.costs or train.constrained)
    # A world can teach only the ways around a violation that its episodes have shown it.
    detours = DETOURS * (train.constrained and bool(recipe.env))
    recording = {"policy": "", "cameras": cameras, "detours": detours}
    cloning = {"every": robot_steps or policy.config.chunk, "actions": fit.robot.actions}
    judging = {"policy": "", "chunk": steps, "repeat_unsafe": False}
    showing = {"policy": EXPERT, "cameras": cameras}

    def if_given(name: str, kind: type[T], defaults: dict[str, Any]) -> T | None:
        return None if getattr(recipe, name) is None else resolved(name, kind, defaults)

    return StageSettings(
        resolved("collect", CollectSettings, recording),
        resolved("clone", CloneSettings, architecture_defaults(architecture, "tune") | cloning),
        fit,
        resolved("keyframes", KeyframeSettings, {"cameras": cameras}),
        resolved("audit", AuditSettings, {"success": to_plain(train.success)}),
        train,
        resolved("eval", EvalSettings, judging),
        if_given("distill", DistillSettings, to_plain(DistillSettings())),
        if_given("demonstrations", CollectSettings, showing),
        baseline,
        if_given("final", FinalSettings, judging),
        if_given("coach", CoachSettings, {}),
    )
