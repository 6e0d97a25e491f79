"""What a real robot's demonstrations teach: waypoints, and a behaviour prior that follows them.

A few hundred outcomes are too few to find which of the pictures' components decide success.

Shapes: M members of the prior, B rows, J joints.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from oneiro.algorithms.residual.demonstrations import (
    Demonstrated,
    encode_demonstrations,
    find_demonstrations,
)
from oneiro.algorithms.residual.optimise import optimise
from oneiro.data.episode import Episode
from oneiro.nn.prior import MEMBERS
from oneiro.nn.waypoints import displaced
from oneiro.rollout.encoding import EpisodeEncoder
from oneiro.world_model.latent.model import LatentWorld

WAYPOINTS, FEWEST_PER_TASK = 8, 5
# Of the variance of each task's waypoints, in held-out demonstrations. Poorer ones mislead.
LEAST_EXPLAINED = 0.5
STEPS, BATCH, LEARNING_RATE, WEIGHT_DECAY = 1000, 128, 2e-3, 0.1
# Standard deviations. A demonstrator is never off course, so the pose is shifted, and the prior
# learns to make up for that.
INPUT_NOISE, POSE_SHIFT = 0.15, 0.3
UNGUIDED = "The demonstrations do not guide the residual, since"


def with_prior(world: LatentWorld, reader: EpisodeEncoder) -> LatentWorld:
    """Takes a world of which only the projection is fitted, and returns it if it gets no prior."""
    episodes = find_demonstrations(reader.corpus)
    if lack := _lack(world, episodes):
        reader.monitor.info(f"{UNGUIDED} {lack}.")
        return world
    size = replace(world.config.size, waypoints=WAYPOINTS)
    guided = LatentWorld(replace(world.config, size=size)).to(world.bound.device)
    guided.projection.load_state_dict(world.projection.state_dict(), strict=False)
    shown, waypoints = encode_demonstrations(episodes, guided, reader), guided.projection.waypoints
    assert waypoints is not None
    joints = [*guided.projection.joints]
    waypoints.unit.copy_(guided.unit[joints])
    waypoints.moving.copy_(shown.moving[joints])
    explained = explained_share(guided, shown)
    reason = f"a demonstration's first frame explains {max(explained, 0):.0%} of where it goes"
    if explained < LEAST_EXPLAINED:
        reader.monitor.info(f"{UNGUIDED} {reason}, and that takes {LEAST_EXPLAINED:.0%}.")
        return world
    reader.monitor.info(f"The demonstrations guide the residual, since {reason}.")
    waypoints.fit(*guided.projection.scene(shown.inputs), shown.route)
    _fit_prior(guided, shown)
    return guided


def refit_prior(world: LatentWorld, reader: EpisodeEncoder) -> None:
    """For another base, whose chunk may have another length. The waypoints are kept."""
    _fit_prior(world, encode_demonstrations(find_demonstrations(reader.corpus), world, reader))


def explained_share(world: LatentWorld, shown: Demonstrated) -> float:
    """Of the waypoints' variance in the worst task, by maps that never saw the episode.

    Only first frames count, since in later ones the arm itself shows where it is going.
    """
    waypoints, places = world.projection.waypoints, shown.route.places
    assert waypoints is not None
    pictures, task = world.projection.scene(shown.inputs)
    predicted = torch.zeros_like(places)
    for fold in shown.folds.unique():
        own = shown.folds == fold
        waypoints.fit(pictures[~own], task[~own], shown.route.rows(~own))
        predicted[own] = waypoints.places(pictures[own], task[own])

    def unexplained(rows: Tensor) -> float:
        error, spread = (
            waypoints.in_units(guess - places[rows]).square().mean()
            for guess in (predicted[rows], places[rows].mean(dim=0))
        )
        return float(error / spread) if spread > 0 else 1.0

    return 1 - max(unexplained(shown.is_first & (shown.tasks == n)) for n in shown.tasks.unique())


def _lack(world: LatentWorld, episodes: dict[int, Episode]) -> str | None:
    config = world.config
    if not world.projection.joints:
        return "no action is a target whose pose the state measures"
    if len(config.instructions) > config.size.tasks + 1:
        return f"waypoints can be learned for at most {config.size.tasks + 1} tasks"
    counts = Counter(config.task_of(episode.instruction) for episode in episodes.values())
    for task, instruction in enumerate(config.instructions):
        if counts[task] < FEWEST_PER_TASK:
            return f"{instruction!r:.200} has fewer than {FEWEST_PER_TASK} safe and successful ones"
    return None


def _fit_prior(world: LatentWorld, shown: Demonstrated) -> None:
    projection, prior = world.projection, world.prior
    assert prior is not None
    prior.steered.copy_(shown.moving)
    ways, others = projection.progress_in(projection(shown.inputs))
    ways = ways.unflatten(1, (world.config.size.waypoints, -1))
    motions = (shown.chunks - projection.origin(shown.inputs.state)[:, 0]) / world.unit
    joints = torch.tensor([*projection.joints], device=ways.device)

    def loss() -> Tensor:
        rows = torch.randint(len(ways), (MEMBERS, BATCH), device=ways.device)
        shift = POSE_SHIFT * torch.randn_like(ways[rows, 0]) * prior.steered[joints]  # [M, B, J]
        known = torch.cat([displaced(ways[rows], shift).flatten(2), others[rows]], dim=2)
        predicted = prior.network(known + INPUT_NOISE * torch.randn_like(known))
        wanted = motions[rows].index_add(2, joints, -shift) * prior.steered
        return F.smooth_l1_loss(predicted, wanted, beta=0.3)

    for _ in optimise(loss, [(prior.parameters(), LEARNING_RATE, WEIGHT_DECAY)], STEPS):
        pass
