"""Each stage's settings: its command's defaults, under the recipe's table."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial

from oneiro.algorithms.fitting.settings import (
    CloneSettings,
    DistillSettings,
    WorldFitSettings,
    student_defaults,
)
from oneiro.algorithms.grpo.settings import TrainSettings
from oneiro.config.recipes import architecture_defaults
from oneiro.core.errors import OneiroError
from oneiro.core.records import to_plain
from oneiro.data.settings import KeyframeSettings
from oneiro.evaluation.settings import AuditSettings, EvalSettings
from oneiro.pipeline.finetune.settings import FinetuneRecipe
from oneiro.pipeline.robot.description import trial_scenes
from oneiro.pipeline.robot.settings import Robot
from oneiro.pipeline.tables import (
    SharedTables,
    divide_budget,
    optional_table,
    resolve_table,
    shared_tables,
)
from oneiro.policies.base import PolicyCheckpoint
from oneiro.rollout.settings import CollectSettings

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


def resolve_tables(
    recipe: FinetuneRecipe,
    source: str,
    policy: PolicyCheckpoint,
    fit: WorldFitSettings,
    chunk: int,
    robot: Robot | None,
    baseline: CloneSettings | None,
) -> FinetuneTables:
    """`chunk` is the number of actions that are run from each call of the policy."""
    table = partial(resolve_table, recipe, source)
    cameras, architecture = fit.cameras, policy.config.architecture
    train = table("train", TrainSettings, architecture_defaults(architecture, "train"))
    train = replace(train, success=fit.success)
    if recipe.safety_budget is not None:
        train = replace(train, safety_budget=recipe.safety_budget)
    train = replace(train, channel_budgets=recipe.channel_budgets or train.channel_budgets)
    # A world model can teach only the ways around a violation that its episodes have shown it.
    detours = DETOURS if train.constrained and recipe.env else 0
    recording = {"policy": "", "cameras": cameras, "detours": detours}
    every = robot.chunk if robot and robot.chunk else policy.config.chunk
    cloning = {"every": every, "actions": fit.robot.actions}
    student = to_plain(DistillSettings(success=fit.success))
    student |= student_defaults(recipe.distill or {})
    scenes = trial_scenes(robot.recording) if robot else EvalSettings.episodes

    return FinetuneTables(
        collect=table("collect", CollectSettings, recording),
        clone=table("clone", CloneSettings, architecture_defaults(architecture, "tune") | cloning),
        fit=replace(fit, costs=fit.costs or train.constrained),
        keyframes=table("keyframes", KeyframeSettings, {"cameras": cameras}),
        audit=table("audit", AuditSettings, {"success": to_plain(train.success)}),
        train=train,
        distill=optional_table(recipe, source, "distill", DistillSettings, student),
        **vars(shared_tables(recipe, source, baseline, cameras, {"chunk": chunk}, scenes)),
    )


def episodes_per_round(
    recipe: FinetuneRecipe, tables: FinetuneTables, has_safety_budget: bool
) -> tuple[int, ...]:
    """The episodes that each round records."""
    periodic, measured = tables.train.eval, 0
    if periodic.env:
        evaluations = 1 + math.ceil(tables.train.iterations / periodic.every)
        measured = recipe.rounds * evaluations * periodic.episodes
    shares = divide_budget(recipe, tables, has_safety_budget, measured)
    scenes = min(min(shares) // tables.collect.episodes_per_scene, tables.keyframes.initial)
    if tables.distill and scenes < FEWEST_TO_DISTIL:
        raise OneiroError(
            f"A round may record only {scenes} scenes, which gives too few initial states to check "
            f"a distilled world on. Raise budget until it has {FEWEST_TO_DISTIL}."
        )
    return shares
