"""Waypoints and the behaviour prior, for an arm that is shown how to reach a red dot."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scenes import make_policy, write_dataset
from toy_arm import SPEC

from oneiro.algorithms.residual.latent_world import fit_latent_world
from oneiro.algorithms.residual.prior import WAYPOINTS, route_of
from oneiro.algorithms.residual.settings import LatentFitSettings, ResidualTrainSettings
from oneiro.algorithms.residual.train import plan_residual, train_residual
from oneiro.backend.weights import CPU
from oneiro.data import layout
from oneiro.data.episode import Episode
from oneiro.nn.projection import inputs_of
from oneiro.policies.folders import own_config
from oneiro.policies.residual.correction import load_network
from oneiro.runs.folder import RunFolder
from oneiro.world_model.latent.folder import load_latent_world

pytestmark = pytest.mark.slow

STEPS, CHUNK, REACH = 16, 4, np.array([10, 5])
FRESH = np.array([[0.6, 0.6], [-0.6, 0.6], [0.6, -0.6], [-0.6, -0.6]])


def picture(dot):
    """[1, 32, 32, 3], for a dot from -1 to 1 on each axis."""
    frame, (column, row) = np.full((1, 32, 32, 3), 200, np.uint8), np.rint(14 + 12 * dot)
    frame[0, int(row) : int(row) + 4, int(column) : int(column) + 4] = 220, 20, 20
    return frame


def demonstration(dot, goal, task="reach", progress=None):
    progress = np.linspace(0, 1, STEPS + 1) if progress is None else progress
    path, steps = (progress[:, None] * goal * REACH).astype(np.float32), len(progress) - 1
    frames, success = np.stack([picture(dot)] * steps), np.arange(steps) == steps - 1
    return Episode(task, frames, path[:-1], path[1:], success, np.zeros((steps, 0), bool))


def demonstrations(count, shown=True, task="reach", seed=0):
    """Unless the goal is `shown`, the dot lies elsewhere."""
    goals, others = np.random.default_rng(seed).uniform(-1, 1, (2, count, 2))
    pairs = zip(goals if shown else others, goals, strict=True)
    return [demonstration(dot, goal, task) for dot, goal in pairs]


def fit(folder, episodes, encoder):
    (write_dataset(folder / "demos", episodes, spec=SPEC) / layout.ORIGIN).unlink()
    make_policy(CHUNK, **vars(SPEC)).save(folder / "base")
    settings = LatentFitSettings(
        policy=str(folder / "base"), encoder=encoder, actions=("absolute",), steps=2, critic_steps=2
    )
    return fit_latent_world([folder / "demos"], settings, folder / "world", CPU)


@pytest.fixture(scope="module")
def guided(tiny_encoder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prior")
    failures = [replace(e, success=np.zeros(STEPS, bool)) for e in demonstrations(9, False, seed=1)]
    assert fit(folder, demonstrations(30) + failures, tiny_encoder).size.waypoints == WAYPOINTS
    return folder


def at_rest(world):
    """Fresh scenes, and a base that proposes to stay where the arm is."""
    features = world.encoder(torch.from_numpy(np.stack([picture(dot) for dot in FRESH])))
    return inputs_of(features, np.zeros((4, 2)), np.zeros((4, CHUNK, 2)), ["reach"] * 4)


def test_the_prior_heads_for_a_dot_that_it_never_saw(guided):
    world = load_latent_world(guided / "world", CPU)
    inputs, projection = at_rest(world), world.model.projection
    last = projection.waypoints.places(*projection.scene(inputs))[:, -1]
    assert np.abs(last.numpy() / REACH - FRESH).max() < 0.15
    residuals = world.model.demonstrated(projection(inputs)).numpy()
    assert (residuals * np.sign(FRESH) > 0.15).all()


def test_a_trained_residual_follows_the_prior(guided):
    """The dynamics are untrained, so nothing else could have taught it."""
    run = RunFolder(guided / "run")
    settings = ResidualTrainSettings(world=guided / "world", iterations=2, ignore_audit=True)
    train_residual(plan_residual(settings), run, CPU)
    network = load_network(own_config(run.policy), run.policy, CPU)
    latents = network.projection(at_rest(load_latent_world(guided / "world", CPU)))
    assert (network.actor(latents).detach().numpy() * np.sign(FRESH) > 0.15).all()


@pytest.mark.parametrize(
    "episodes",
    [
        demonstrations(30, shown=False),
        demonstrations(30) + demonstrations(12, shown=False, task="wave", seed=1),
        demonstrations(30) + demonstrations(4, task="wave", seed=1),
    ],
    ids=["hidden goal", "one task's hidden goal", "too few of one task"],
)
def test_demonstrations_that_would_mislead_give_no_prior(episodes, tiny_encoder, tmp_path):
    assert fit(tmp_path, episodes, tiny_encoder).size.waypoints == 0
    assert load_latent_world(tmp_path / "world", CPU).model.prior is None


def test_a_pause_moves_no_waypoint(guided):
    world, even = load_latent_world(guided / "world", CPU).model, np.linspace(0, 1, 20)
    paused = np.concatenate([np.zeros(30), even[:9], np.full(20, even[8]), even[9:]])
    plain, slow = (
        route_of(demonstration(FRESH[0], FRESH[0], progress=own), world, np.zeros(1, int)).places
        for own in (even, paused)
    )
    assert torch.equal(plain, slow)
    assert np.allclose(plain[0, -1], FRESH[0] * REACH)
