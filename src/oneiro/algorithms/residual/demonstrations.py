"""A real robot's demonstrations, as rows that waypoints and a behaviour prior can be fitted to.

Shapes: N frames, D action size.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from oneiro.data.corpus import Corpus
from oneiro.data.demonstrations import unexplored
from oneiro.data.episode import Episode
from oneiro.nn.projection import Inputs
from oneiro.nn.waypoints import Route
from oneiro.rollout.encoding import EpisodeEncoder
from oneiro.world_model.latent.model import LatentWorld

FOLDS = 12
# A few demonstrations are encoded more densely than once for each call, to about so many frames.
DENSE_FRAMES, MOST_FRAMES = 1024, 4096
# A pose whose range is fewer of its own steps than this only jitters.
FEWEST_STEPS_IN_RANGE = 5


class Demonstrated(NamedTuple):
    inputs: Inputs
    chunks: Tensor  # [N, D] the mean of the next chunk's actions
    route: Route
    tasks: Tensor  # [N]
    folds: Tensor  # [N]
    is_first: Tensor  # [N] of its episode
    moving: Tensor  # [D] 1 for a target whose pose is measured and moves, and otherwise 0


def find_demonstrations(corpus: Corpus) -> dict[int, Episode]:
    """The safe successes, by their numbers and without frames."""
    numbers = corpus.distinct(
        number for number in unexplored(corpus) if corpus.dataset_of(number).observed_every == 1
    )
    episodes = zip(numbers, corpus.stream(numbers, frames=False), strict=True)
    return {n: one for n, one in episodes if one.succeeded and not one.violations.any()}


def encode_demonstrations(
    episodes: dict[int, Episode], world: LatentWorld, reader: EpisodeEncoder
) -> Demonstrated:
    config, device = world.config, world.bound.device
    stride = min(config.chunk, math.ceil(sum(map(len, episodes.values())) / DENSE_FRAMES))
    if stride < config.chunk:  # Otherwise a cache would already hold these very rows.
        reader = replace(reader, config=replace(config, chunk=stride), base=None)
    inputs, moving = reader.encode([*episodes]).inputs, moving_poses(episodes.values(), world)

    parts, tasks = [], []
    for episode in episodes.values():
        steps = np.arange(0, episode.steps_until_success, stride)
        actions = config.spec.action.pad(episode.actions, len(episode) + config.chunk)
        route = route_of(episode, world, steps, moving)
        tasks.append(config.task_of(episode.instruction))
        parts.append({
            "chunks": torch.tensor(actions[steps[:, None] + np.arange(config.chunk)].mean(axis=1)),
            "places": route.places,
            "ahead": route.ahead,
            "tasks": torch.full(steps.shape, tasks[-1]),
            # A task's episodes take turns, so that every fold leaves most of it to learn from.
            "folds": torch.full(steps.shape, tasks.count(tasks[-1]) % FOLDS),
            "is_first": torch.tensor(steps == 0),
        })  # fmt: skip
    columns = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    assert len(columns["tasks"]) == len(inputs.proposal)

    order = torch.randperm(len(inputs.proposal))
    chosen = order[(torch.arange(len(order)) < MOST_FRAMES) | columns["is_first"][order]]
    kept = {name: column[chosen].to(device) for name, column in columns.items()}
    route = Route(kept.pop("places"), kept.pop("ahead"))
    return Demonstrated(inputs.rows(chosen, device), route=route, moving=moving, **kept)


def moving_poses(episodes: Iterable[Episode], world: LatentWorld) -> Tensor:
    paths = [_poses(episode, world) for episode in episodes]
    poses, steps = torch.cat(paths), torch.cat([path.diff(dim=0) for path in paths])
    # Neither a rare glitch nor an encoder that seldom flips by one tick may pass for motion.
    span = poses.quantile(0.99, dim=0) - poses.quantile(0.01, dim=0)
    usual_step = (steps.square().sum(dim=0) / steps.count_nonzero(dim=0).clamp(min=1)).sqrt()
    return (span > FEWEST_STEPS_IN_RANGE * usual_step).float()


def route_of(episode: Episode, world: LatentWorld, steps: np.ndarray, moving: Tensor) -> Route:
    """The waypoints divide the path to success evenly, so that a pause moves none of them."""
    poses = _poses(episode, world)[: episode.steps_until_success] / world.unit * moving
    travelled = F.pad(poses.diff(dim=0).norm(dim=1).cumsum(dim=0), (1, 0)).cpu()
    shares = torch.linspace(0, 1, world.config.size.waypoints + 1)[1:]
    times = torch.searchsorted(travelled, shares * travelled[-1])
    places = torch.tensor(episode.actions)[times][:, [*world.projection.joints]]
    return Route(places.expand(len(steps), -1, -1), torch.tensor(steps)[:, None] <= times)


def _poses(episode: Episode, world: LatentWorld) -> Tensor:
    """[T, D], and constant where none is measured."""
    return world.projection.origin(world.unit.new_tensor(episode.states))[:, 0]
