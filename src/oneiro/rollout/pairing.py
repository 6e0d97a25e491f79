"""A policy in a world: whether they fit, and how many actions run from each call."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from oneiro.core.interfaces import Observation
from oneiro.core.spec import Spec, require_compatible
from oneiro.core.vla import VlaOptions
from oneiro.policies.base import PolicyCheckpoint
from oneiro.policies.loading import open_policy
from oneiro.rollout.loop import Actor
from oneiro.world_model.video.config import WorldConfig
from oneiro.world_model.video.imagination import steps_per_call
from oneiro.world_model.video.robot import mean_actions, robot_frames


class Pairing(NamedTuple):
    files: PolicyCheckpoint
    steps: int
    """Actions that are run from each call."""
    warnings: tuple[str, ...]


def pair_with_world(
    policy: Path, options: VlaOptions, world: WorldConfig, named: object, most: int | None = None
) -> Pairing:
    """`named` is the world model's name in a message, and `most` a further limit on the steps."""
    robot, title, wanted = world.spec.robot, f"The policy {policy}", world.robot_chunk
    files = open_policy(policy, options, robot)
    if (paced := paced_options(files, options, world, title)) != options:
        files = open_policy(policy, paced, robot)
    require_compatible(files.config.spec, title, robot, named)
    given = min(filter(None, (files.config.chunk, wanted, most)))
    steps = steps_per_call(given, title, world)
    if not wanted or steps == wanted:
        return Pairing(files, steps, ())
    differs = (
        f"The robot runs {wanted} actions from each call, but {named} runs {steps} of {policy}'s. "
        f"Have the robot run {steps} too: LeRobot calls this n_action_steps."
    )
    return Pairing(files, steps, (differs,))


def paced_options(
    files: PolicyCheckpoint, options: VlaOptions, world: WorldConfig, title: str
) -> VlaOptions:
    """The chunk defaults to the world model's, so `eval` and an export run what was trained."""
    config, has_pace = files.config, world.robot_chunk or world.spec.frame_stride > 1
    horizon = config.vla and config.vla.horizon
    if options.chunk or not horizon:
        return options
    steps = steps_per_call(horizon if has_pace else config.chunk, title, world)
    return options if steps == config.chunk else replace(options, chunk=steps)


def on_frames(act: Actor, world: Spec) -> Actor:
    """A robot's actor as one that sees a world model's frames, and gives an action for each."""

    def by_frames(observation: Observation[Any]) -> torch.Tensor:
        actions = act(replace(observation, frames=robot_frames(observation.frames, world)))
        return mean_actions(torch.as_tensor(actions), world.frame_stride)

    return by_frames
