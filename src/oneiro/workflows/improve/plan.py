"""Checking a recipe and sharing out its budget, before any real episode is spent."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch

from oneiro.backend.device import describe_device
from oneiro.core.budgets import ANY
from oneiro.core.errors import OneiroError
from oneiro.core.files import fingerprint
from oneiro.core.records import to_plain
from oneiro.core.spec import require_compatible
from oneiro.envs.registry import EnvKind, find_env
from oneiro.episodes.corpus import Corpus
from oneiro.evaluation.promotion import promotion_level
from oneiro.evaluation.rounds import ImproveFolder, ImproveRecord
from oneiro.evaluation.safety import budgets_of_training, measurable_budgets
from oneiro.evaluation.statistics import paired_p_value
from oneiro.fitting.beginning import Beginning
from oneiro.policies.loading import open_policy
from oneiro.policies.vla.lora import require_peft
from oneiro.rl.settings import TrainSettings
from oneiro.rollout.collect import check_collection
from oneiro.rollout.pairing import paced_options
from oneiro.rollout.settings import MAX_EPISODES
from oneiro.workflows.improve.resuming import changed_stages
from oneiro.workflows.improve.robot import (
    TRIAL_SETTINGS,
    check_shares,
    describe_robot,
    unset_robot_warnings,
    usual_scenes,
)
from oneiro.workflows.improve.settings import Loop, Recipe, RecordingSettings
from oneiro.workflows.improve.stages import StageSettings, decided, fit_settings, stage_settings
from oneiro.workflows.improve.worlds import planned_world
from oneiro.world.imagination import steps_per_call

FEWEST_RECORDED, FEWEST_TO_DISTIL = 10, 12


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

    @property
    def budgets(self) -> dict[str, float]:
        """Shares of episodes, whether the loop or its training was given them."""
        return budgets_of_training(to_plain(self.stages.train))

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


def plan_rounds(recipe: Recipe, source: object) -> ImprovePlan:
    if recipe.policy is None or not (recipe.env or recipe.datasets):
        raise OneiroError(
            f"{source} must name `env` and `policy`, or pass --env and --policy. For a robot with "
            "no simulator, name its demonstrations as `datasets` in place of `env`."
        )
    if recipe.env and recipe.robot is not None:
        raise OneiroError(f"{source}: [robot] is for a run with no `env`. Remove one of the two.")
    robot, env = (None, find_env(recipe.env)) if recipe.env else describe_robot(recipe, source)
    start = Beginning(Path(init)) if isinstance(init := recipe.fit.get("init"), str) else None
    policy = open_policy(recipe.policy, recipe.vla, env.spec)
    named = f"The policy {recipe.policy}"
    require_compatible(policy.config.spec, named, env.spec, env.name)
    fit = fit_settings(recipe, source, policy, start, env)
    pace = planned_world(fit, start, env, recipe.datasets)
    if (options := paced_options(policy, recipe.vla, pace, named)) != recipe.vla:
        policy = open_policy(recipe.policy, options, env.spec)
        recipe = replace(recipe, vla=options)
    steps = steps_per_call(policy.config.chunk, named, pace)
    if robot:
        recipe = replace(recipe, eval={"episodes": usual_scenes(robot)} | recipe.eval)
    horizon = policy.config.vla and policy.config.vla.horizon
    robot_steps = steps if robot and (pace.robot_chunk or horizon) else None
    stages = stage_settings(recipe, source, policy, fit, steps, robot_steps)

    if robot and stages.train.constrained and not robot.channels:
        raise OneiroError(
            f"{source}: a safety budget needs violations to be labelled. Name their kinds as "
            "`channels` under [robot]."
        )
    _check_budgets(recipe, stages.train, env)
    if not robot:
        check_collection(env, stages.collect)
    recorded = env.spec.with_cameras(stages.collect.cameras, env.name)
    imagined = recorded.with_cameras(stages.fit.cameras, "The recording")
    require_compatible(policy.config.spec, named, imagined, "a world")
    if policy.config.architecture == "openvla_oft" and stages.train.adapter_rank:
        require_peft()
    if policy.blueprint:
        policy.blueprint.tokenizer()
    if stages.train.eval.env:
        find_env(stages.train.eval.env)

    inputs: dict[str, Any] = {
        "policy": policy.fingerprint,
        "world": start and fingerprint(start.folder),
        "episodes": 0,
    }
    if recipe.datasets:
        corpus = Corpus(recipe.datasets, imagined.cameras)
        require_compatible(corpus.spec, corpus, env.spec, env.name)
        if not robot:  # A person is asked for them instead, with the first rollouts.
            corpus.require_success_labels()
        inputs["episodes"] = len(corpus)
    shares = _shares(recipe, stages)
    if robot:
        check_shares(robot, min(shares), stages.eval.episodes)
    return ImprovePlan(
        recipe, stages, env, policy.folder, policy.config.architecture, shares, inputs, robot,
        robot_steps, (*policy.warnings, *unset_robot_warnings(recipe, pace)) if robot else (),
    )  # fmt: skip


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


def _shares(loop: Loop, stages: StageSettings) -> tuple[int, ...]:
    judged, looks = stages.eval.episodes, stages.train.eval
    level = promotion_level(loop.verdicts, bool(budgets_of_training(to_plain(stages.train))))
    if paired_p_value(judged, 0) >= level:
        raise OneiroError(
            f"eval.episodes is {judged}, with which no policy could ever be promoted. Raise it."
        )
    watched = looks.episodes * (1 + math.ceil(stages.train.iterations / looks.every))
    repeated = stages.eval.violation_videos if stages.eval.repeat_unsafe else 0
    measured = loop.verdicts * 2 * (judged + repeated) + loop.rounds * watched * bool(looks.env)
    share, extra = divmod(loop.budget - measured, loop.rounds)
    if share < FEWEST_RECORDED:
        raise OneiroError(
            f"budget is {loop.budget}, but measuring takes {measured} episodes, and each of "
            f"{loop.rounds} rounds records at least {FEWEST_RECORDED}. Raise it above "
            f"{measured + loop.rounds * FEWEST_RECORDED - 1}, or lower rounds or eval.episodes."
        )
    scenes = min(share // stages.collect.takes, stages.keyframes.initial)
    if stages.distill and scenes < FEWEST_TO_DISTIL:
        raise OneiroError(
            f"A round may record only {scenes} scenes, which gives too few starts to check a "
            f"distilled world on. Raise budget until it has {FEWEST_TO_DISTIL}."
        )
    if share >= MAX_EPISODES:
        raise OneiroError(f"A round records fewer than {MAX_EPISODES:,} episodes. Lower budget.")
    return tuple(share + (number < extra) for number in range(loop.rounds))
