"""A robot that only a person can run. All that is known of it comes from its datasets."""

from __future__ import annotations

import json
import math
from dataclasses import replace

from oneiro.algorithms.fitting.robot import RobotSettings
from oneiro.core.errors import OneiroError
from oneiro.core.records import from_plain
from oneiro.data.corpus import Corpus, has_robot_settings
from oneiro.data.dataset import Dataset
from oneiro.data.instructions import one_wording
from oneiro.data.label_file import require_channel_names
from oneiro.data.proposal import propose
from oneiro.envs.kind import EnvKind
from oneiro.envs.options import DEFAULT_OPTIONS
from oneiro.evaluation.comparison.schedule import MAX_SCENES
from oneiro.pipeline.finetune.settings import FinetuneRecipe
from oneiro.pipeline.robot.settings import RecordingSettings
from oneiro.world_model.video.config import WorldConfig

# A policy is slower than the person who showed it how.
TIME_ALLOWANCE = 1.5
USUAL_SCENES = 50
MOST_ROBOT_TASKS = 50
# What a person's trials have a use for in [eval].
TRIAL_SETTINGS = ("episodes",)


def describe_robot(recipe: FinetuneRecipe, source: object) -> tuple[RecordingSettings, EnvKind]:
    """The settings with their defaults filled in, and an env that has no simulator."""
    if keys := sorted(vars(RobotSettings()).keys() & (recipe.robot or {})):
        raise OneiroError(f"{source}: '{keys[0]}' is about the world. Move it to [fit.robot].")
    robot = from_plain(RecordingSettings, recipe.robot or {}, f"{source}, in [robot]")
    _refuse_simulated(recipe, source)
    require_channel_names(robot.channels)
    corpus = Corpus(recipe.datasets, ())
    first = corpus.datasets[0]
    given = [task for dataset in corpus.datasets for task in dataset.tasks if task]
    tasks = robot.tasks or tuple(dict.fromkeys(one_wording(given)))
    if not 0 < len(tasks) <= MOST_ROBOT_TASKS:
        raise OneiroError(
            f"{corpus} has {len(tasks)} instructions. Name from 1 to {MOST_ROBOT_TASKS} to record "
            "and judge, as `tasks` under [robot]."
        )
    longest = corpus.max_steps / corpus.spec.frame_rate
    seconds = robot.episode_seconds or float(math.ceil(TIME_ALLOWANCE * longest))
    spec = replace(corpus.spec, state=first.spec.state, cost_channels=robot.channels)
    env = EnvKind(f"the robot of {first.root}", spec, corpus.max_steps, None, {}, has_expert=False)
    return replace(robot, tasks=tasks, episode_seconds=seconds), env


def usual_scenes(robot: RecordingSettings) -> int:
    return math.ceil(USUAL_SCENES / len(robot.tasks)) * len(robot.tasks)


def check_shares(robot: RecordingSettings, rollouts: int, scenes: int) -> None:
    if min(rollouts, scenes) < len(robot.tasks):
        raise OneiroError(
            f"A round has {rollouts} rollouts and {scenes} scenes, too few for {len(robot.tasks)} "
            "tasks. Raise budget and eval.episodes, or name fewer robot.tasks."
        )
    if scenes > MAX_SCENES:
        raise OneiroError(f"eval.episodes is {scenes}, and a schedule has at most {MAX_SCENES:,}.")


def unset_robot_warnings(recipe: FinetuneRecipe, world: WorldConfig) -> list[str]:
    if has_robot_settings(world.spec) or world.robot_chunk:
        return []
    table = propose(Dataset(recipe.datasets[0]))
    proposed = ", ".join(f"{name} = {json.dumps(value)}" for name, value in table.items())
    text = (
        "The recipe has no [fit.robot], so the world takes every frame at its full size. "
        f"{recipe.datasets[0]} suggests: {proposed}."
    )
    return [text] if table else []


def _refuse_simulated(recipe: FinetuneRecipe, source: object) -> None:
    unusable = [name for name in ("demonstrations", "final") if getattr(recipe, name) is not None]
    if recipe.simulator != DEFAULT_OPTIONS:
        unusable.append("simulator")
    if recipe.policy is None:
        unusable.append("baseline")
    unusable += [f"collect.{key}" for key in recipe.collect]
    unusable += [f"eval.{key}" for key in recipe.eval if key not in TRIAL_SETTINGS]
    periodic = recipe.train.get("eval")
    if isinstance(periodic, dict) and periodic.get("env"):
        unusable.append("train.eval.env")
    if unusable:
        raise OneiroError(
            f"{source} names no `env`, so a person records each episode, and '{unusable[0]}' has "
            "nothing to act on. Remove it, or name the environment."
        )
