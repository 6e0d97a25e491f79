"""Each stage's settings: its command's defaults, under the recipe's table."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial

from oneiro.algorithms.fitting.pretrained import PretrainedInit
from oneiro.algorithms.fitting.settings import (
    CloneSettings,
    DistillSettings,
    WorldFitSettings,
    student_defaults,
)
from oneiro.algorithms.grpo.settings import TrainSettings
from oneiro.config.recipes import architecture_defaults, merged
from oneiro.core.errors import OneiroError
from oneiro.core.records import from_plain, to_plain
from oneiro.data.settings import KeyframeSettings
from oneiro.envs.registry import EnvKind
from oneiro.evaluation.settings import AuditSettings, EvalSettings
from oneiro.pipeline.finetune.first_world import tied_cameras
from oneiro.pipeline.finetune.settings import FinetuneRecipe
from oneiro.pipeline.settings import FinalSettings
from oneiro.pipeline.tables import (
    SharedTables,
    divide_budget,
    episodes_of,
    resolve_optional_table,
    resolve_table,
)
from oneiro.policies.base import PolicyCheckpoint
from oneiro.policies.detection import EXPERT
from oneiro.rollout.settings import CollectSettings
from oneiro.world_model.video.config import SuccessChoice, SuccessRule

DETOURS = 2
FEWEST_TO_DISTIL = 12


@dataclass(frozen=True, kw_only=True)
class FinetuneTables(SharedTables):
    collect: CollectSettings
    clone: CloneSettings
    fit: WorldFitSettings
    keyframes: KeyframeSettings
    audit: AuditSettings
    train: TrainSettings
    distill: DistillSettings | None


def fit_settings(
    recipe: FinetuneRecipe,
    source: str,
    policy: PolicyCheckpoint,
    pretrained: PretrainedInit | None,
    env: EnvKind,
) -> WorldFitSettings:
    rank, needs = recipe.fit.get("adapter_rank"), policy.config.spec
    inherited = pretrained.defaults(rank if isinstance(rank, int) else None) if pretrained else {}
    defaults = merged(to_plain(WorldFitSettings()), inherited)
    fit = resolve_table(recipe, source, "fit", WorldFitSettings, defaults)
    # Training's rule is the one by which the world model is calibrated, audited and distilled.
    chosen = from_plain(SuccessChoice, recipe.train.get("success", {}), f"{source}, in [train]")
    rule = chosen.over(fit.success.over(pretrained.config.success if pretrained else SuccessRule()))
    fit = replace(fit, success=SuccessChoice(rule.frames, rule.threshold))
    cameras = tied_cameras(fit, pretrained, env) or fit.cameras or needs.cameras
    return replace(fit, cameras=tuple(cameras), state=fit.state or bool(needs.state))


def resolve_tables(
    recipe: FinetuneRecipe,
    source: str,
    policy: PolicyCheckpoint,
    fit: WorldFitSettings,
    chunk: int,
    robot_chunk: int | None,
    baseline: CloneSettings | None,
) -> FinetuneTables:
    table, optional = (
        partial(resolve_table, recipe, source),
        partial(resolve_optional_table, recipe, source),
    )
    cameras = fit.cameras
    architecture = policy.config.architecture
    train = table("train", TrainSettings, architecture_defaults(architecture, "train"))
    train = replace(train, success=fit.success)
    if recipe.safety_budget is not None:
        train = replace(train, safety_budget=recipe.safety_budget)
    train = replace(train, channel_budgets=recipe.channel_budgets or train.channel_budgets)
    fit = replace(fit, costs=fit.costs or train.constrained)
    # A world model can teach only the ways around a violation that its episodes have shown it.
    detours = DETOURS if train.constrained and recipe.env else 0
    recording = {"policy": "", "cameras": cameras, "detours": detours}
    cloning = {"every": robot_chunk or policy.config.chunk, "actions": fit.robot.actions}
    eval_defaults = {"policy": "", "chunk": chunk, "repeat_unsafe": False}
    expert_defaults = {"policy": EXPERT, "cameras": cameras}
    student = to_plain(DistillSettings(success=fit.success))
    student |= student_defaults(recipe.distill or {})

    return FinetuneTables(
        collect=table("collect", CollectSettings, recording),
        clone=table("clone", CloneSettings, architecture_defaults(architecture, "tune") | cloning),
        fit=fit,
        keyframes=table("keyframes", KeyframeSettings, {"cameras": cameras}),
        audit=table("audit", AuditSettings, {"success": to_plain(train.success)}),
        train=train,
        eval=table("eval", EvalSettings, eval_defaults),
        distill=optional("distill", DistillSettings, student),
        demonstrations=optional("demonstrations", CollectSettings, expert_defaults),
        baseline=baseline,
        final=optional("final", FinalSettings, eval_defaults),
    )


def episodes_per_round(
    recipe: FinetuneRecipe, tables: FinetuneTables, budgeted: bool, bootstrap_episodes: int
) -> tuple[int, ...]:
    """The episodes that each round records."""
    measured, periodic = episodes_of(tables.final), tables.train.eval
    if periodic.env:
        evaluations = 1 + math.ceil(tables.train.iterations / periodic.every)
        measured += recipe.rounds * evaluations * periodic.episodes
    shares = divide_budget(recipe, tables.eval, budgeted, bootstrap_episodes, measured)
    scenes = min(min(shares) // tables.collect.takes, tables.keyframes.initial)
    if tables.distill and scenes < FEWEST_TO_DISTIL:
        raise OneiroError(
            f"A round may record only {scenes} scenes, which gives too few initial states to check "
            f"a distilled world on. Raise budget until it has {FEWEST_TO_DISTIL}."
        )
    return shares
