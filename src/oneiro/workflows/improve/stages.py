"""Each stage's settings: its command's defaults, under the recipe's table."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

from oneiro.config.recipes import architecture_defaults, merged
from oneiro.core.records import from_plain, to_plain
from oneiro.envs.registry import EnvKind
from oneiro.episodes.settings import KeyframeSettings
from oneiro.evaluation.settings import AuditSettings, EvalSettings
from oneiro.fitting.pretrained import PretrainedInit
from oneiro.fitting.settings import CloneSettings, DistillSettings, WorldFitSettings
from oneiro.pipeline.settings import FinalSettings
from oneiro.pipeline.tables import if_given, resolved
from oneiro.policies.base import PolicyCheckpoint
from oneiro.rl.settings import TrainSettings
from oneiro.rollout.actors import EXPERT
from oneiro.rollout.settings import CollectSettings
from oneiro.workflows.improve.settings import Recipe
from oneiro.workflows.improve.worlds import tied_cameras
from oneiro.world.config import SuccessChoice, SuccessRule

DETOURS = 2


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


def fit_settings(
    recipe: Recipe,
    source: object,
    policy: PolicyCheckpoint,
    start: PretrainedInit | None,
    env: EnvKind,
) -> WorldFitSettings:
    rank, needs = recipe.fit.get("adapter_rank"), policy.config.spec
    begun = start.defaults(rank if isinstance(rank, int) else None) if start else {}
    defaults = merged(to_plain(WorldFitSettings()), begun)
    fit = resolved(recipe, source, "fit", WorldFitSettings, defaults)
    # Training's rule is the one by which the world is calibrated, audited and distilled.
    chosen = from_plain(SuccessChoice, recipe.train.get("success", {}), f"{source}, in [train]")
    rule = chosen.over(fit.success.over(start.config.success if start else SuccessRule()))
    fit = replace(fit, success=SuccessChoice(rule.frames, rule.threshold))
    cameras = tied_cameras(fit, start, env) or fit.cameras or needs.cameras
    return replace(fit, cameras=tuple(cameras), state=fit.state or bool(needs.state))


def stage_settings(
    recipe: Recipe,
    source: object,
    policy: PolicyCheckpoint,
    fit: WorldFitSettings,
    steps: int,
    robot_steps: int | None,
    baseline: CloneSettings | None,
) -> StageSettings:
    table, optional = partial(resolved, recipe, source), partial(if_given, recipe, source)
    cameras = fit.cameras
    architecture = policy.config.architecture
    train = table("train", TrainSettings, architecture_defaults(architecture, "train"))
    train = replace(train, success=fit.success)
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

    return StageSettings(
        table("collect", CollectSettings, recording),
        table("clone", CloneSettings, architecture_defaults(architecture, "tune") | cloning),
        fit,
        table("keyframes", KeyframeSettings, {"cameras": cameras}),
        table("audit", AuditSettings, {"success": to_plain(train.success)}),
        train,
        table("eval", EvalSettings, judging),
        optional("distill", DistillSettings, to_plain(DistillSettings(success=fit.success))),
        optional("demonstrations", CollectSettings, showing),
        baseline,
        optional("final", FinalSettings, judging),
    )
