"""The linear map from a scene to a demonstrator's waypoints."""

import pytest
import torch

from oneiro.nn.waypoints import Route, Waypoints, displaced

ROWS, COMPONENTS, COUNT, JOINTS = 400, 5, 3, 2
UNIT = torch.tensor([2.0, 0.5])


def fitted(seed):
    """Each of two tasks has its own true map. Rows that have passed a waypoint mislead."""
    torch.manual_seed(seed)
    pictures, second = torch.randn(ROWS, COMPONENTS), torch.rand(ROWS) < 0.5
    maps, origins = torch.randn(2, COUNT, COMPONENTS, JOINTS), 50 * torch.randn(2, COUNT, JOINTS)
    truth = torch.einsum("nc,nkcj->nkj", pictures, maps[second.long()]) + origins[second.long()]
    ahead, task = torch.rand(ROWS, COUNT) < 0.7, 2.0 * second[:, None] - 1
    waypoints = Waypoints(COMPONENTS, 1, COUNT, JOINTS)
    waypoints.fit(pictures, task, Route(truth.where(ahead[..., None], 999), ahead))
    waypoints.unit.copy_(UNIT)
    return waypoints, pictures, task, truth


@pytest.mark.parametrize("seed", range(5))
def test_each_task_gets_its_own_map_from_the_frames_before_a_waypoint(seed):
    waypoints, pictures, task, truth = fitted(seed)
    assert (waypoints.places(pictures, task) - truth).square().mean().sqrt() < 0.1


@pytest.mark.parametrize("seed", range(5))
def test_displacing_the_ways_is_moving_the_pose(seed):
    waypoints, pictures, task, truth = fitted(seed)
    pose, shift = truth[:, 0] + torch.randn(ROWS, JOINTS), torch.randn(ROWS, JOINTS)
    moved = displaced(waypoints(pictures, task, pose), shift)
    assert torch.allclose(moved, waypoints(pictures, task, pose + shift * UNIT), atol=1e-3)
