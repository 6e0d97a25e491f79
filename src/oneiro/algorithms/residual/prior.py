"""What a real robot's demonstrations teach: waypoints, and a behaviour prior that follows them.

A few hundred outcomes are too few to find which of the pictures' components decide success.

Shapes: N frames, K waypoints, J joints, D action size.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from oneiro.algorithms.residual.optimise import optimise
from oneiro.data.demonstrations import unexplored
from oneiro.data.episode import Episode
from oneiro.nn.prior import MEMBERS
from oneiro.nn.projection import Inputs
from oneiro.nn.waypoints import Route, displaced
from oneiro.rollout.encoding import EpisodeEncoder
from oneiro.world_model.latent.model import LatentWorld

WAYPOINTS, FOLDS = 8, 12
FEWEST_PER_TASK = 5
# Of the variance of each task's waypoints, in held-out demonstrations. Poorer ones mislead.
LEAST_EXPLAINED = 0.5
# A few demonstrations are encoded more densely than once for each call, to about so many frames.
DENSE_FRAMES, MOST_FRAMES = 1024, 4096
STEPS, BATCH, LEARNING_RATE, WEIGHT_DECAY = 1000, 128, 2e-3, 0.1
# Standard deviations. A demonstrator is never off course, so the pose is shifted, and the prior
# learns to make up for that.
INPUT_NOISE, POSE_SHIFT = 0.15, 0.3


class Demonstrated(NamedTuple):
    inputs: Inputs
    chunks: Tensor  # [N, D] the mean of the next chunk's actions
    route: Route
    tasks: Tensor  # [N]
    folds: Tensor  # [N]


def with_prior(world: LatentWorld, reader: EpisodeEncoder) -> LatentWorld:
    """Takes a world of which only the projection is fitted, and returns it if it gets no prior."""
    episodes = _demonstrations(world, reader)
    if not episodes:
        return world
    size = replace(world.config.size, waypoints=WAYPOINTS)
    guided = LatentWorld(replace(world.config, size=size)).to(world.bound.device)
    guided.projection.load_state_dict(world.projection.state_dict(), strict=False)
    shown = _encoded(episodes, guided, reader)
    explained = explained_share(guided, shown)
    found = f"The pictures explain {max(explained, 0):.0%} of where a demonstration goes"
    if explained < LEAST_EXPLAINED:
        reader.monitor.info(f"{found}, too little to guide the residual. More of them would help.")
        return world
    reader.monitor.info(f"{found}, so the demonstrations guide the residual.")
    fit_prior(guided, shown)
    return guided


def route_of(episode: Episode, world: LatentWorld, steps: np.ndarray) -> Route:
    """The waypoints divide the path to success evenly, so that a pause moves none of them."""
    length, projection = int(episode.success.argmax()) + 1, world.projection
    poses = projection.origin(world.unit.new_tensor(episode.states[:length]))[:, 0] / world.unit
    travelled = F.pad(poses.diff(dim=0).norm(dim=1).cumsum(dim=0), (1, 0)).cpu()
    times = torch.searchsorted(travelled, travelled[-1] * torch.linspace(0, 1, WAYPOINTS + 1)[1:])
    places = torch.tensor(episode.actions)[times][:, [*projection.joints]]
    return Route(places.expand(len(steps), -1, -1), torch.tensor(steps)[:, None] <= times)


def explained_share(world: LatentWorld, shown: Demonstrated) -> float:
    """Of the waypoints' variance in the worst task, by maps that never saw the episode."""
    waypoints, route, unit = world.projection.waypoints, shown.route, _joint_unit(world)
    assert waypoints is not None
    pictures, task = world.projection.scene(shown.inputs)
    predicted = torch.zeros_like(route.places)
    for fold in shown.folds.unique():
        own = shown.folds == fold
        waypoints.fit(pictures[~own], task[~own], route.rows(~own), unit)
        predicted[own] = waypoints.places(pictures[own], task[own])

    def unexplained(rows: Tensor) -> float:
        places, ahead = route.rows(rows)
        error, spread = (
            ((guess - places) / unit)[ahead].square().mean()
            for guess in (predicted[rows], places.mean(dim=0))
        )
        return float(error / spread) if spread > 0 else 1.0

    return 1 - max(unexplained(shown.tasks == number) for number in shown.tasks.unique())


def fit_prior(world: LatentWorld, shown: Demonstrated) -> None:
    projection, prior = world.projection, world.prior
    assert projection.waypoints is not None
    assert prior is not None
    projection.waypoints.fit(*projection.scene(shown.inputs), shown.route, _joint_unit(world))
    ways, others = projection.progress_in(projection(shown.inputs))
    ways = ways.unflatten(1, (WAYPOINTS, -1))
    motions = (shown.chunks - projection.origin(shown.inputs.state)[:, 0]) / world.unit
    joints = torch.tensor([*projection.joints], device=ways.device)

    def loss() -> Tensor:
        rows = torch.randint(len(ways), (MEMBERS, BATCH), device=ways.device)
        shift = POSE_SHIFT * torch.randn_like(ways[rows, 0])  # [M, B, J]
        known = torch.cat([displaced(ways[rows], shift).flatten(2), others[rows]], dim=2)
        predicted = prior.network(known + INPUT_NOISE * torch.randn_like(known))
        return F.smooth_l1_loss(predicted, motions[rows].index_add(2, joints, -shift), beta=0.3)

    for _ in optimise(loss, [(prior.parameters(), LEARNING_RATE, WEIGHT_DECAY)], STEPS):
        pass


def _demonstrations(world: LatentWorld, reader: EpisodeEncoder) -> dict[int, Episode]:
    """By their numbers, without frames. There are none unless every task has enough."""
    corpus, config = reader.corpus, world.config
    numbers = [n for n in unexplored(corpus) if corpus.dataset_of(n).observed_every == 1]
    numbers = corpus.distinct(numbers) if world.projection.joints else []
    episodes = zip(numbers, corpus.stream(numbers, frames=False), strict=True)
    found = {number: episode for number, episode in episodes if episode.succeeded}
    tasks = [config.task_of(episode.instruction) for episode in found.values()]
    fewest = min(map(tasks.count, range(len(config.instructions))))
    return found if fewest >= FEWEST_PER_TASK else {}


def _encoded(
    episodes: dict[int, Episode], world: LatentWorld, reader: EpisodeEncoder
) -> Demonstrated:
    config, device = world.config, world.bound.device
    stride = min(config.chunk, math.ceil(sum(map(len, episodes.values())) / DENSE_FRAMES))
    encoded = replace(reader, config=replace(config, chunk=stride), base=None).encode([*episodes])
    columns, tasks = [], []
    for episode in episodes.values():
        steps = np.arange(0, episode.success.argmax() + 1, stride)
        actions = config.spec.action.pad(episode.actions, len(episode) + config.chunk)
        chunks = torch.from_numpy(actions[steps[:, None] + np.arange(config.chunk)].mean(axis=1))
        tasks.append(config.task_of(episode.instruction))
        # Each task's episodes take turns, so that every fold leaves most of a task to learn from.
        own = torch.tensor([tasks[-1], tasks.count(tasks[-1]) % FOLDS]).expand(len(steps), -1)
        columns.append((chunks, *route_of(episode, world, steps), *own.T))
    chosen = torch.randperm(len(encoded.inputs.proposal))[:MOST_FRAMES]
    chunks, places, ahead, *labels = (
        torch.cat(column)[chosen].to(device) for column in zip(*columns, strict=True)
    )
    return Demonstrated(encoded.inputs.rows(chosen, device), chunks, Route(places, ahead), *labels)


def _joint_unit(world: LatentWorld) -> Tensor:
    return world.unit[[*world.projection.joints]]
