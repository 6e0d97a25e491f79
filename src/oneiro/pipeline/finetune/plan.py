"""Checking a recipe of fine-tuning and sharing out its budget, before any real episode is spent."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

import torch

from oneiro.algorithms.fitting.pretrained import PretrainedInit
from oneiro.algorithms.fitting.settings import CloneSettings
from oneiro.algorithms.grpo.settings import TrainSettings
from oneiro.core.budgets import ANY
from oneiro.core.errors import OneiroError
from oneiro.core.files import fingerprint
from oneiro.core.hub import local_folder
from oneiro.core.monitor import Monitor
from oneiro.core.spec import Spec, require_compatible
from oneiro.data.corpus import Corpus, require_actions_of
from oneiro.envs.kind import EnvKind
from oneiro.envs.registry import find_env
from oneiro.evaluation.comparison.safety import measurable_budgets
from oneiro.evaluation.rounds import ImproveFolder, ImproveRecord
from oneiro.evaluation.settings import BudgetSettings
from oneiro.pipeline.finetune.first_world import fit_settings, planned_world
from oneiro.pipeline.finetune.resuming import changed_tables
from oneiro.pipeline.finetune.settings import FinetuneRecipe
from oneiro.pipeline.finetune.tables import FinetuneTables, episodes_per_round, resolve_tables
from oneiro.pipeline.plan import Plan
from oneiro.pipeline.robot.description import (
    check_episode_counts,
    finetuning_warnings,
    require_violation_channels,
    robot_or_env,
)
from oneiro.pipeline.tables import baseline_settings, baseline_spec, check_demonstrations, env_of
from oneiro.policies.base import NewPolicy, PolicyCheckpoint
from oneiro.policies.loading import create_policy, open_policy, require_log_probs
from oneiro.policies.registry import ARCHITECTURES, BUILT_IN
from oneiro.rollout.collect import check_collection
from oneiro.rollout.pairing import paced_options
from oneiro.world_model.video.imagination import steps_per_call


@dataclass(frozen=True, kw_only=True)
class FinetunePlan(Plan):
    keeps_simulators = False
    why_unmeasured = (
        "It was a data-collection round: its policy is not measured, and records the next one's "
        "episodes."
    )

    settings: FinetuneRecipe
    tables: FinetuneTables
    policy: Path
    policy_is_tiny: bool

    def acting_device(self, device: torch.device) -> str:
        """A tiny policy acts sooner on the CPU than its frames would reach a GPU."""
        return "cpu" if self.policy_is_tiny else str(device)

    def record(self, device: torch.device) -> ImproveRecord:
        record = super().record(device)
        if self.robot:
            record.settings.update(collect={})
        return record

    def check_resume(self, run: ImproveFolder, device: torch.device) -> list[str]:
        # Real episodes cost too much to lose to a setting that turns out not to fit.
        may_change = self.robot or run.was_set_back()
        free = run.stages_to_come(self.settings.rounds) if may_change else ()
        return changed_tables(run, self.record(device), free)

    def set_aside_outdated(self, run: ImproveFolder, changed: list[str], monitor: Monitor) -> None:
        if changed and (fruitless := run.fruitless_round()):
            fruitless.reopen(changed)
        for table in changed:
            monitor.info(f"[{table}] has changed, and holds from here on.")
            run.round(len(run.finished_rounds()) + 1).discard_unfinished(table)


def plan_finetuning(recipe: FinetuneRecipe, source: str, run: ImproveFolder) -> FinetunePlan:
    baseline = baseline_settings(recipe, source)
    if not (recipe.policy or baseline) or not (recipe.env or recipe.datasets):
        raise OneiroError(
            f"{source} must name `env` and `policy`, or pass --env and --policy. For a robot with "
            "no simulator, name its demonstrations as `datasets` in place of `env`."
        )
    robot, env = robot_or_env(recipe, source)
    init = recipe.fit.get("init")
    pretrained = PretrainedInit(Path(init)) if isinstance(init, str) else None
    name = Path(recipe.policy or run.baseline)
    policy, subject = _first_policy(name, recipe, baseline, env), f"The policy {name}"
    require_compatible(policy.config.spec, subject, env.spec, env.name)

    # The world model decides how many of the policy's actions are run from each call.
    fit = fit_settings(recipe, source, policy.config.spec, pretrained, env)
    world = planned_world(fit, pretrained, env, recipe.datasets)
    if (options := paced_options(policy, recipe.vla, world, subject)) != recipe.vla:
        policy = open_policy(name, options, env.spec)
        recipe = replace(recipe, vla=options)
    chunk = steps_per_call(policy.config.chunk, subject, world)
    if robot:
        horizon = policy.config.vla and policy.config.vla.horizon
        robot = replace(robot, chunk=chunk if world.robot_chunk or horizon else None)
    tables = resolve_tables(recipe, source, policy, fit, chunk, robot, baseline)

    if robot and tables.train.constrained:
        require_violation_channels(robot.recording, source)
    safety = _safety_budgets(recipe, tables.train, env)
    if not robot:
        check_collection(env, tables.collect)
    check_demonstrations(tables, env)
    collected = env.spec.with_cameras(tables.collect.cameras, env.name)
    imagined = collected.with_cameras(tables.fit.cameras, "The recording")
    require_compatible(policy.config.spec, subject, imagined, "a world")
    policy.require_trainable()
    if tables.train.eval.env:
        periodic = find_env(tables.train.eval.env)
        require_compatible(policy.config.spec, subject, periodic.spec, "train.eval.env")

    given_episodes = 0
    if recipe.datasets:
        corpus = Corpus(recipe.datasets, imagined.cameras)
        imitates = baseline or (recipe.clone_all and recipe.clone_rounds)
        _check_datasets(corpus, env, policy.config.spec if imitates else None, subject)
        if not robot:  # A person is asked for them instead, with the first rollouts.
            corpus.require_success_labels()
        given_episodes = len(corpus)
    recorded = episodes_per_round(recipe, tables, bool(safety.budgets))
    if robot:
        check_episode_counts(robot.recording, min(recorded), tables.eval.episodes)
    return FinetunePlan(
        settings=replace(recipe, policy=recipe.policy and str(name)),
        tables=tables,
        env=env,
        policy=policy.folder,
        policy_is_tiny=ARCHITECTURES[policy.config.architecture].tiny,
        recorded=recorded,
        inputs={
            "policy": "cloned" if baseline else policy.fingerprint,
            "world": pretrained and fingerprint(pretrained.folder),
            "episodes": given_episodes,
            "versions": env.with_training_layouts().versions,
        },
        pretrained=tables.fit.init,
        safety=safety,
        robot=robot,
        warnings=(*policy.warnings, *finetuning_warnings(recipe, world, robot)) if robot else (),
        final_env=env_of(recipe, tables.final.init_states) if tables.final else None,
    )


def _first_policy(
    name: Path, recipe: FinetuneRecipe, baseline: CloneSettings | None, env: EnvKind
) -> PolicyCheckpoint:
    if baseline:  # It is not cloned yet, so an untrained one is checked in its place.
        new = NewPolicy(baseline_spec(baseline, env), size=baseline.size)
        return create_policy(name, BUILT_IN, new)
    require_log_probs(local_folder(name))
    return open_policy(name, recipe.vla, env.spec)


def _check_datasets(corpus: Corpus, env: EnvKind, imitator: Spec | None, subject: str) -> None:
    """`imitator` is what a policy that clones their episodes reads."""
    require_compatible(corpus.spec, corpus, env.spec, env.name)
    for dataset in corpus.datasets:
        require_actions_of(dataset, env.spec.action, env.name)
        if imitator:
            needs = replace(dataset.spec, state=imitator.state)
            require_compatible(needs, subject, dataset.spec, dataset.root)


def _safety_budgets(recipe: FinetuneRecipe, train: TrainSettings, env: EnvKind) -> BudgetSettings:
    """Refuses those that training would refuse only after a round's episodes had been spent."""
    is_codeworld = train.safety.rule == "codeworld"
    if recipe.budgets and is_codeworld:
        raise OneiroError(
            "safety_budget is a share of episodes, which train.safety.rule codeworld does not "
            "keep. Leave one out."
        )
    if train.constrained:
        measurable_budgets(train.budgets or {ANY: 0}, env.spec.cost_channels, env.name)
    if is_codeworld:  # Its budget is no share of episodes.
        return BudgetSettings()
    if train.budgets and train.keyframe_share == 1:
        raise OneiroError("A safety budget needs whole episodes. Lower train.keyframe_share.")
    return BudgetSettings(safety_budget=train.safety_budget, channel_budgets=train.channel_budgets)
