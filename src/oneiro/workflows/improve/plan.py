"""Checking a recipe and sharing out its budget, before any real episode is spent."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch

from oneiro.backend.device import describe_device
from oneiro.backend.noise import derive_seed
from oneiro.core.budgets import ANY
from oneiro.core.errors import OneiroError
from oneiro.core.files import fingerprint
from oneiro.core.records import to_plain
from oneiro.core.spec import require_compatible
from oneiro.envs.registry import EnvKind, find_env
from oneiro.episodes.corpus import Corpus
from oneiro.evaluation.rounds import ImproveFolder, ImproveRecord
from oneiro.evaluation.safety import budgets_of_training, measurable_budgets
from oneiro.evaluation.settings import EvalSettings
from oneiro.fitting.beginning import Beginning
from oneiro.fitting.coaching import require_coachable
from oneiro.fitting.matching import require_matchable
from oneiro.fitting.settings import CloneSettings
from oneiro.policies.config import PolicyConfig
from oneiro.policies.loading import PolicyFiles, open_policy
from oneiro.policies.vla.lora import require_peft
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
    baseline_settings,
    decided,
    fit_settings,
    stage_settings,
)
from oneiro.workflows.improve.worlds import planned_world
from oneiro.world.imagination import steps_per_call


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
    robot: RecordingSettings | None = None
    """Where a person records. `env` then has no simulator."""
    robot_steps: int | None = None
    """Actions that the robot must run from each call, where LeRobot might run another number."""
    warnings: tuple[str, ...] = ()
    final_env: EnvKind | None = None

    @property
    def budgets(self) -> dict[str, float]:
        """Shares of episodes, whether the loop or its training was given them."""
        return budgets_of_training(to_plain(self.stages.train))

    def seed(self, stage: str, number: int = 0) -> int:
        """A run that goes on from another's policy meets new scenes, even under the same seed."""
        return derive_seed(self.loop.seed, f"{stage} {self.inputs['policy']}", number) % 2**32

    def given_datasets(self, run: ImproveFolder) -> list[Path]:
        """All that no round records."""
        return [*self.loop.datasets, *[run.demonstrations] * bool(self.stages.demonstrations)]

    def acts_on(self, device: torch.device) -> str:
        """The built-in policy acts sooner on the CPU than its frames would reach a GPU."""
        return "cpu" if self.architecture == "mini" else str(device)

    def judging(self, settings: EvalSettings) -> EvalSettings:
        """With the run's policy options and safety budgets."""
        budgets = {name: getattr(self.stages.train, name) for name in NO_BUDGETS}
        return replace(settings, vla=self.loop.vla, **(budgets if self.budgets else {}))

    def record(self, device: torch.device) -> ImproveRecord:
        settings = {f.name: to_plain(getattr(self.loop, f.name)) for f in fields(Loop)}
        for name, table in to_plain(self.stages).items():
            if table is not None:
                settings[name] = {key: table[key] for key in table if key not in decided(name)}
        if self.robot:
            trials = {key: settings["eval"][key] for key in TRIAL_SETTINGS}
            settings |= {"collect": {}, "eval": trials, "robot": to_plain(self.robot)}
        return ImproveRecord(settings, self.inputs, describe_device(device))

    def require_same(self, run: ImproveFolder, device: torch.device) -> None:
        self.changed_stages(run, device)

    def changed_stages(self, run: ImproveFolder, device: torch.device) -> list[str]:
        """Those whose settings differ from the run's, and may. Any other difference is refused."""
        # A person's episodes cost too much to lose to a setting that turns out not to fit.
        free = run.stages_to_come(self.loop.rounds) if self.robot else ()
        return changed_stages(run, self.record(device), free)


def plan_rounds(recipe: Recipe, source: object, run: ImproveFolder) -> ImprovePlan:
    baseline = baseline_settings(recipe, source)
    if not (recipe.policy or baseline) or not (recipe.env or recipe.datasets):
        raise OneiroError(
            f"{source} must name `env` and `policy`, or pass --env and --policy. For a robot with "
            "no simulator, name its demonstrations as `datasets` in place of `env`."
        )
    if recipe.env and recipe.robot is not None:
        raise OneiroError(f"{source}: [robot] is for a run with no `env`. Remove one of the two.")
    robot, env = (None, _env(recipe)) if recipe.env else describe_robot(recipe, source)
    start = Beginning(Path(init)) if isinstance(init := recipe.fit.get("init"), str) else None
    name = recipe.policy or run.baseline
    policy = (
        _policy_to_be(name, baseline, env) if baseline else open_policy(name, recipe.vla, env.spec)
    )
    named = f"The policy {name}"
    require_compatible(policy.config.spec, named, env.spec, env.name)
    fit = fit_settings(recipe, source, policy, start, env)
    pace = planned_world(fit, start, env, recipe.datasets)
    if recipe.match_policy:
        require_matchable(policy.config, pace)
    if (options := paced_options(policy, recipe.vla, pace, named)) != recipe.vla:
        policy = open_policy(name, options, env.spec)
        recipe = replace(recipe, vla=options)
    steps = steps_per_call(policy.config.chunk, named, pace)
    if robot:
        recipe = replace(recipe, eval={"episodes": usual_scenes(robot)} | recipe.eval)
    horizon = policy.config.vla and policy.config.vla.horizon
    robot_steps = steps if robot and (pace.robot_chunk or horizon) else None
    stages = stage_settings(recipe, source, policy, fit, steps, robot_steps, baseline)

    if stages.coach:
        _check_coaching(recipe, stages, source)
        require_coachable(policy.config, pace)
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
    if policy.config.architecture == "openvla_oft" and stages.train.adapter_rank:
        require_peft()
    if policy.blueprint:
        policy.blueprint.tokenizer()
    if stages.train.eval.env:
        watched = find_env(stages.train.eval.env)
        require_compatible(policy.config.spec, named, watched.spec, "train.eval.env")

    inputs: dict[str, Any] = {
        "policy": "cloned" if baseline else policy.fingerprint,
        "world": start and fingerprint(start.folder),
        "episodes": 0,
    }
    if recipe.datasets:
        corpus = Corpus(recipe.datasets, imagined.cameras)
        require_compatible(corpus.spec, corpus, env.spec, env.name)
        if not robot:  # A person is asked for them instead, with the first rollouts.
            corpus.require_success_labels()
        inputs["episodes"] = len(corpus)
    shares = recorded_shares(recipe, stages)
    if robot:
        check_shares(robot, min(shares), stages.eval.episodes)
    return ImprovePlan(
        recipe, stages, env, policy.folder, policy.config.architecture, shares, inputs, robot,
        robot_steps, (*policy.warnings, *unset_robot_warnings(recipe, pace)) if robot else (),
        _env(recipe, stages.final.init_states) if stages.final else None,
    )  # fmt: skip


def _env(recipe: Recipe, init_states: str | None = None) -> EnvKind:
    assert recipe.env is not None
    options = recipe.simulator
    return find_env(recipe.env, replace(options, init_states=init_states or options.init_states))


def _policy_to_be(folder: Path, baseline: CloneSettings, env: EnvKind) -> PolicyFiles:
    """Enough of it to check the recipe before any demonstration is recorded."""
    seen = env.spec.with_cameras(baseline.cameras, env.name)
    spec = replace(seen, state=seen.state if baseline.state else (), cost_channels=())
    return PolicyFiles(folder, PolicyConfig("mini", spec, baseline.size))


def _check_coaching(recipe: Recipe, stages: StageSettings, source: object) -> None:
    clashes = {
        "a run with no `env`": not recipe.env,
        "[distill]": stages.distill,
        "train.eval.env": stages.train.eval.env,
        "another's rules of training": stages.train.borrows_rules,
    }
    for name in filter(clashes.get, clashes):
        raise OneiroError(f"{source}: [coach] does not go with {name}. Leave one out.")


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
