"""Where a demonstrator would take the arm in this scene, seen from where the arm is.

A linear map finds that from a dozen demonstrations, where a network would need hundreds.

Shapes: N rows, C components of the pictures, T those of the task, K waypoints, J joints.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

RIDGE = 0.02
GAIN = 1.5


class Route(NamedTuple):
    """That of each row's episode."""

    places: Tensor  # [N, K, J]
    ahead: Tensor  # [N, K] whether the waypoint is still to come

    def rows(self, chosen: Tensor) -> Route:
        return Route(self.places[chosen], self.ahead[chosen])


class Waypoints(nn.Module):
    weights: Tensor
    unit: Tensor
    moving: Tensor
    """[J] 0 for a joint at rest, whose jitter must not count."""

    def __init__(self, components: int, tasks: int, count: int, joints: int) -> None:
        super().__init__()
        self.register_buffer("weights", torch.zeros(count, (1 + tasks) * (1 + components), joints))
        self.register_buffer("unit", torch.ones(joints))
        self.register_buffer("moving", torch.ones(joints))

    def forward(self, pictures: Tensor, task: Tensor, pose: Tensor) -> Tensor:
        """[N, C], [N, T] and [N, J] to [N, K, J], the way from the pose to each waypoint."""
        return _compressed(self.in_units(self.places(pictures, task) - pose[:, None]))

    def in_units(self, distances: Tensor) -> Tensor:
        return distances / self.unit * self.moving

    def places(self, pictures: Tensor, task: Tensor) -> Tensor:
        """[N, K, J] in the robot's units."""
        return torch.einsum("nf,kfj->nkj", _regressors(pictures, task), self.weights)

    def fit(self, pictures: Tensor, task: Tensor, route: Route) -> None:
        """A waypoint learns only from the frames before it, since things are moved there."""
        regressors = _regressors(pictures, task).double()
        # Each task has an intercept, which is all but free.
        free_first = F.pad(torch.ones_like(pictures[0]), (1, 0), value=1e-4)
        ridge = torch.diag(RIDGE * free_first.repeat(1 + task.shape[1]))
        for number, weights in enumerate(self.weights):
            rows = route.ahead[:, number]
            x, y = regressors[rows], route.places[rows, number].double()
            weights.copy_(torch.linalg.solve(x.T @ x / len(x) + ridge, x.T @ y / len(x)))


def displaced(ways: Tensor, shift: Tensor) -> Tensor:
    """[..., K, J] ways as they would be from a pose that is [..., J] units further on."""
    return _compressed((ways / GAIN).sinh() - shift.unsqueeze(-2))


def _compressed(distances: Tensor) -> Tensor:
    """The last part of the way decides success, so it gets most of the range."""
    return GAIN * distances.asinh()


def _regressors(pictures: Tensor, task: Tensor) -> Tensor:
    """Their outer product, so that each task has a map of its own."""
    pictures, task = (F.pad(part, (1, 0), value=1.0) for part in (pictures, task))
    return (task[:, :, None] * pictures[:, None]).flatten(1)
