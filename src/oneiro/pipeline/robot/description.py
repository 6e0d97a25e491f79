"""A robot that only a person can run. All that is known of it comes from its datasets."""

from __future__ import annotations

import json
import math
from dataclasses import replace

from oneiro.algorithms.fitting.robot import RobotSettings
from oneiro.core.errors import OneiroError
from oneiro.core.records import from_plain
from oneiro.core.spec import ActionSpec
from oneiro.data.corpus import Corpus, has_robot_settings
from oneiro.data.dataset import Dataset
from oneiro.data.demonstrations import motion_limits
from oneiro.data.instructions import one_wording
from oneiro.data.label_file import require_channel_names
from oneiro.data.proposal import propose
from oneiro.envs.kind import EnvKind
from oneiro.envs.options import DEFAULT_OPTIONS
from oneiro.evaluation.comparison.actions import LARGEST_TUNED_CHANGE
from oneiro.evaluation.comparison.schedule import MAX_SCENES
from oneiro.pipeline.finetune.settings import FinetuneRecipe
from oneiro.pipeline.robot.flags import flagged_camera_faults, require_session_flags
from oneiro.pipeline.robot.settings import TRIAL_SETTINGS, RecordingSettings, Robot
from oneiro.pipeline.settings import RunSettings
from oneiro.pipeline.tables import env_of
from oneiro.world_model.video.config import WorldConfig

# A policy is slower than the person who showed it how.
TIME_ALLOWANCE = 1.5
USUAL_SCENES = 50
MOST_ROBOT_TASKS = 50
# In units of the bound. A residual that sits at its bound everywhere has learned no correction.
LARGEST_RESIDUAL_CHANGE = 0.9


def robot_or_env(recipe: RunSettings, source: str) -> tuple[Robot | None, EnvKind]:
    """A robot comes with an env that has no simulator."""
    if not recipe.env:
        return _describe_robot(recipe, source)
    if recipe.robot is not None:
        raise OneiroError(f"{source}: [robot] is for a run with no `env`. Remove one of the two.")
    return None, env_of(recipe)


def _describe_robot(recipe: RunSettings, source: str) -> tuple[Robot, EnvKind]:
    is_residual = not isinstance(recipe, FinetuneRecipe)
    given_keys = {key for key, value in (recipe.robot or {}).items() if value != []}
    if not is_residual and (keys := sorted(vars(RobotSettings()).keys() & given_keys)):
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
    steps, change = corpus.max_steps, LARGEST_TUNED_CHANGE
    if is_residual:
        require_session_flags(robot, first, source)
        spec = replace(spec, action=_known_actions(corpus, robot))
        steps, change = math.ceil(seconds * spec.fps), LARGEST_RESIDUAL_CHANGE
    if robot.largest_change is not None:
        change = robot.largest_change
    robot = replace(robot, tasks=tasks, episode_seconds=seconds, largest_change=change)
    env = EnvKind(f"the robot of {first.root}", spec, steps, None, {}, has_expert=False)
    return Robot(robot, motion_limits(corpus, spec), is_residual), env


def _known_actions(corpus: Corpus, robot: RecordingSettings) -> ActionSpec:
    """The limits depend on which numbers are targets, so that is asked for if it is in doubt."""
    if robot.actions:
        return corpus.spec.action.stated_as(robot.actions)
    corpus.require_known_actions("--robot.actions")
    return replace(corpus.spec.action, assumed=False)


def require_violation_channels(robot: RecordingSettings, source: str) -> None:
    if not robot.channels:
        raise OneiroError(
            f"{source}: a safety budget needs violations to be labelled. Name their kinds as "
            "`channels` under [robot]."
        )


def trial_scenes(robot: RecordingSettings, least: int = USUAL_SCENES) -> int:
    """Rounded up, so that every task has as many."""
    return math.ceil(least / len(robot.tasks)) * len(robot.tasks)


def check_episode_counts(robot: RecordingSettings, rollouts: int, scenes: int) -> None:
    if min(rollouts, scenes) < len(robot.tasks):
        raise OneiroError(
            f"A round has {rollouts} rollouts and {scenes} scenes, too few for {len(robot.tasks)} "
            "tasks. Raise budget and eval.episodes, or name fewer robot.tasks."
        )
    if scenes > MAX_SCENES:
        raise OneiroError(f"eval.episodes is {scenes}, and a schedule has at most {MAX_SCENES:,}.")


def finetuning_warnings(recipe: FinetuneRecipe, world: WorldConfig, robot: Robot) -> list[str]:
    """Flags are not refused, since a person may record for fine-tuning by other means."""
    dataset = Dataset(recipe.datasets[0])
    warnings = [
        f"The robot of robot.flags cannot record for this run: {fault}."
        for fault in flagged_camera_faults(robot.recording, dataset)
    ]
    has_robot_table = has_robot_settings(world.spec) or world.robot_chunk
    if not has_robot_table and (table := propose(dataset)):
        proposed = ", ".join(f"{name} = {json.dumps(value)}" for name, value in table.items())
        warnings.append(
            "The recipe has no [fit.robot], so the world takes every frame at its full size. "
            f"{recipe.datasets[0]} suggests: {proposed}."
        )
    return warnings


def _refuse_simulated(recipe: RunSettings, source: str) -> None:
    unusable = [name for name in ("demonstrations", "final") if getattr(recipe, name) is not None]
    if recipe.simulator != DEFAULT_OPTIONS:
        unusable.append("simulator")
    if recipe.policy is None:
        unusable.append("baseline")
    unusable += [f"eval.{key}" for key in recipe.eval if key not in TRIAL_SETTINGS]
    if isinstance(recipe, FinetuneRecipe):
        unusable += [f"collect.{key}" for key in recipe.collect]
        periodic = recipe.train.get("eval")
        if isinstance(periodic, dict) and periodic.get("env"):
            unusable.append("train.eval.env")
    if unusable:
        raise OneiroError(
            f"{source} names no `env`, so a person records each episode, and '{unusable[0]}' has "
            "nothing to act on. Remove it, or name the environment."
        )
