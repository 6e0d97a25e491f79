"""Checking a recipe of fine-tuning and sharing out its budget, before any real episode is spent."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch

from oneiro.backend.device import describe_device
from oneiro.core.budgets import ANY
from oneiro.core.errors import OneiroError
from oneiro.core.files import fingerprint
from oneiro.core.hub import local_folder
from oneiro.core.monitor import Monitor
from oneiro.core.records import to_plain
from oneiro.core.spec import require_compatible
from oneiro.envs.registry import EnvKind, find_env
from oneiro.episodes.corpus import Corpus, require_action_names
from oneiro.evaluation.comparison.promotion import promotion_level
from oneiro.evaluation.comparison.safety import budgets_of_training, measurable_budgets
from oneiro.evaluation.rounds import ImproveFolder, ImproveRecord
from oneiro.evaluation.settings import EvalSettings
from oneiro.evaluation.statistics import paired_power
from oneiro.fitting.pretrained import PretrainedInit
from oneiro.pipeline.plan import Plan
from oneiro.pipeline.tables import baseline_settings, baseline_spec, env_of, recorded_tables
from oneiro.policies.base import NewPolicy
from oneiro.policies.loading import create_policy, open_policy, require_log_probs
from oneiro.policies.registry import ARCHITECTURES, BUILT_IN
from oneiro.rl.settings import TrainSettings
from oneiro.rollout.actors import open_player
from oneiro.rollout.collect import check_collection
from oneiro.rollout.pairing import paced_options
from oneiro.workflows.improve.resuming import NO_BUDGETS, changed_stages
from oneiro.workflows.improve.robot import (
    TRIAL_SETTINGS,
    check_shares,
    describe_robot,
    unset_robot_warnings,
    usual_scenes,
)
from oneiro.workflows.improve.settings import Loop, Recipe, RecordingSettings
from oneiro.workflows.improve.shares import recorded_shares
from oneiro.workflows.improve.stages import (
    StageSettings,
    fit_settings,
    stage_settings,
)
from oneiro.workflows.improve.worlds import planned_world
from oneiro.world.imagination import steps_per_call

EXAMPLE_SUCCESSES = 0.4, 0.6, 0.7


@dataclass(frozen=True, kw_only=True)
class ImprovePlan(Plan):
    loop: Loop
    stages: StageSettings
    policy: Path
    architecture: str
    robot: RecordingSettings | None = None
    """Where a person records. `env` then has no simulator."""
    robot_steps: int | None = None
    """Actions that the robot must run from each call, where LeRobot might run another number."""

    @property
    def budgets(self) -> dict[str, float]:
        """Shares of episodes, whether the loop or its training was given them."""
        return budgets_of_training(to_plain(self.stages.train))

    @property
    def given_policy(self) -> str:
        return str(self.loop.policy or self.policy)

    def input_paths(self) -> list[Path]:
        given = None if self.stages.baseline else self.policy
        return list(filter(None, (given, self.stages.fit.init, *self.loop.datasets)))

    def notes(self) -> list[str]:
        return [describe_power(self)] if self.robot else []

    def acts_on(self, device: torch.device) -> str:
        """The built-in policy acts sooner on the CPU than its frames would reach a GPU."""
        return "cpu" if ARCHITECTURES[self.architecture].tiny else str(device)

    def judging(self, settings: EvalSettings) -> EvalSettings:
        """With the run's policy options and safety budgets."""
        budgets = {name: getattr(self.stages.train, name) for name in NO_BUDGETS}
        return replace(settings, vla=self.loop.vla, **(budgets if self.budgets else {}))

    def record(self, device: torch.device) -> ImproveRecord:
        settings = {f.name: to_plain(getattr(self.loop, f.name)) for f in fields(Loop)}
        settings |= recorded_tables(self.stages)
        if self.robot:
            trials = {key: settings["eval"][key] for key in TRIAL_SETTINGS}
            settings |= {"collect": {}, "eval": trials, "robot": to_plain(self.robot)}
        return ImproveRecord(settings, self.inputs, describe_device(device))

    def require_same(self, run: ImproveFolder, device: torch.device) -> None:
        self.changed_stages(run, device)

    def reopen(self, run: ImproveFolder, device: torch.device, monitor: Monitor) -> None:
        changed = self.changed_stages(run, device)
        if changed and (fruitless := run.fruitless_round()):
            fruitless.reopen(changed)
        for stage in changed:
            monitor.info(f"[{stage}] has changed, and holds from here on.")
            run.round(len(run.finished_rounds()) + 1).discard_unfinished(stage)

    def changed_stages(self, run: ImproveFolder, device: torch.device) -> list[str]:
        """Those whose settings differ from the run's, and may. Any other difference is refused."""
        # Real episodes cost too much to lose to a setting that turns out not to fit.
        may_change = self.robot or run.was_set_back()
        free = run.stages_to_come(self.loop.rounds) if may_change else ()
        return changed_stages(run, self.record(device), free)


def describe_power(plan: ImprovePlan) -> str:
    """A person should know this before spending an afternoon on trials."""
    scenes, (old, *better) = plan.stages.eval.episodes, EXAMPLE_SUCCESSES
    level = promotion_level(plan.loop.verdicts, bool(plan.budgets))
    chances = [
        f"{paired_power(scenes, new * (1 - old), old * (1 - new), level):.0%} at {new:.0%}"
        for new in better
    ]
    return (
        f"A verdict's trials take {scenes} scenes. Against a baseline at {old:.0%}, a "
        f"policy is promoted with a chance of {', and '.join(chances)}. eval.episodes sets them."
    )


def plan_rounds(recipe: Recipe, source: object, run: ImproveFolder) -> ImprovePlan:
    baseline = baseline_settings(recipe, source, bool(recipe.policy), bool(recipe.datasets))
    if not (recipe.policy or baseline) or not (recipe.env or recipe.datasets):
        raise OneiroError(
            f"{source} must name `env` and `policy`, or pass --env and --policy. For a robot with "
            "no simulator, name its demonstrations as `datasets` in place of `env`."
        )
    if recipe.env and recipe.robot is not None:
        raise OneiroError(f"{source}: [robot] is for a run with no `env`. Remove one of the two.")
    robot, env = (None, env_of(recipe)) if recipe.env else describe_robot(recipe, source)
    start = PretrainedInit(Path(init)) if isinstance(init := recipe.fit.get("init"), str) else None
    name = recipe.policy or run.baseline
    if baseline:
        new = NewPolicy(baseline_spec(baseline, env), size=baseline.size)
        policy = create_policy(name, BUILT_IN, new)
    else:
        require_log_probs(local_folder(name))
        policy = open_policy(name, recipe.vla, env.spec)
    named = f"The policy {name}"
    require_compatible(policy.config.spec, named, env.spec, env.name)
    fit = fit_settings(recipe, source, policy, start, env)
    pace = planned_world(fit, start, env, recipe.datasets)
    if (options := paced_options(policy, recipe.vla, pace, named)) != recipe.vla:
        policy = open_policy(name, options, env.spec)
        recipe = replace(recipe, vla=options)
    steps = steps_per_call(policy.config.chunk, named, pace)
    if robot:
        recipe = replace(recipe, eval={"episodes": usual_scenes(robot)} | recipe.eval)
    horizon = policy.config.vla and policy.config.vla.horizon
    robot_steps = steps if robot and (pace.robot_chunk or horizon) else None
    stages = stage_settings(recipe, source, policy, fit, steps, robot_steps, baseline)

    if robot and stages.train.constrained and not robot.channels:
        raise OneiroError(
            f"{source}: a safety budget needs violations to be labelled. Name their kinds as "
            "`channels` under [robot]."
        )
    _check_budgets(recipe, stages.train, env)
    if not robot:
        check_collection(env, stages.collect)
    if stages.demonstrations:
        check_collection(env, stages.demonstrations)
        open_player(stages.demonstrations.policy, env, "cpu")
    recorded = env.spec.with_cameras(stages.collect.cameras, env.name)
    imagined = recorded.with_cameras(stages.fit.cameras, "The recording")
    require_compatible(policy.config.spec, named, imagined, "a world")
    policy.require_trainable()
    if stages.train.eval.env:
        watched = find_env(stages.train.eval.env)
        require_compatible(policy.config.spec, named, watched.spec, "train.eval.env")

    inputs: dict[str, Any] = {
        "policy": "cloned" if baseline else policy.fingerprint,
        "world": start and fingerprint(start.folder),
        "episodes": 0,
        "versions": env.with_training_layouts().versions,
    }
    if recipe.datasets:
        corpus = Corpus(recipe.datasets, imagined.cameras)
        require_compatible(corpus.spec, corpus, env.spec, env.name)
        imitates = baseline or (recipe.clone_all and recipe.clone_rounds)
        for dataset in corpus.datasets:
            require_action_names(dataset, env.spec.action.names, env.name)
            if imitates:
                needs = replace(dataset.spec, state=policy.config.spec.state)
                require_compatible(needs, named, dataset.spec, dataset.root)
        if not robot:  # A person is asked for them instead, with the first rollouts.
            corpus.require_success_labels()
        inputs["episodes"] = len(corpus)
    shares = recorded_shares(recipe, stages)
    if robot:
        check_shares(robot, min(shares), stages.eval.episodes)
    return ImprovePlan(
        loop=recipe,
        stages=stages,
        env=env,
        policy=policy.folder,
        architecture=policy.config.architecture,
        recorded=shares,
        inputs=inputs,
        robot=robot,
        robot_steps=robot_steps,
        warnings=(*policy.warnings, *unset_robot_warnings(recipe, pace)) if robot else (),
        final_env=env_of(recipe, stages.final.init_states) if stages.final else None,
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
