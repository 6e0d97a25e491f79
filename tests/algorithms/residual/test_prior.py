"""Waypoints and the behaviour prior, for an arm that is shown how to reach a red dot."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import toy_arm
from scenes import make_policy, write_dataset

from oneiro.algorithms.residual import actor_critic, prior, train
from oneiro.algorithms.residual.demonstrations import moving_poses, route_of
from oneiro.algorithms.residual.latent_world import fit_latent_world, fitted_for
from oneiro.algorithms.residual.settings import LatentFitSettings, ResidualTrainSettings
from oneiro.backend.weights import CPU
from oneiro.core.interfaces import Observation
from oneiro.core.monitor import SILENT, Monitor
from oneiro.core.spec import ActionSpec
from oneiro.data import layout
from oneiro.data.episode import Episode
from oneiro.nn import image_encoder
from oneiro.nn.projection import inputs_of
from oneiro.policies.folders import own_config
from oneiro.policies.frozen import open_base
from oneiro.policies.residual.correction import Correction, load_network
from oneiro.runs.folder import RunFolder
from oneiro.world_model.latent.folder import load_latent_world

pytestmark = pytest.mark.slow

# Beside the two joints that reach, one stays at rest and one number is a speed.
POSES = "x.pos", "y.pos", "roll.pos"
KINDS, HIGH = ("absolute", "absolute", "absolute", "delta"), (10, 5, 1, 1)
ACTION = ActionSpec((*POSES, "wheel"), KINDS, (0,) * 4, tuple(-n for n in HIGH), HIGH, True)
SPEC = replace(toy_arm.SPEC, action=ACTION, state=POSES)
STEPS, CHUNK, REACH = 24, 4, np.array([10, 5])
FRESH = np.array([[0.6, 0.6], [-0.6, 0.6], [0.6, -0.6], [-0.6, -0.6]])


def picture(dot, arm):
    """[1, 32, 32, 3], for places from -1 to 1 on each axis."""
    frame = np.full((1, 32, 32, 3), 200, np.uint8)
    for place, colour in ((arm, (20, 20, 220)), (dot, (220, 20, 20))):
        column, row = np.rint(14 + 12 * place).astype(int)
        frame[0, row : row + 3, column : column + 3] = colour
    return frame


def demonstration(dot, goal, task="reach", progress=None):
    """It succeeds two steps before its end."""
    progress = np.linspace(0, 1, STEPS + 1) if progress is None else progress
    places = np.append(progress, [1, 1])[:, None] * goal
    steps, random = len(places) - 1, np.random.default_rng(len(places))
    states = np.c_[places[:-1] * REACH, random.choice([0, 0.088], steps)].astype(np.float32)
    actions = np.c_[places[1:] * REACH, np.zeros(steps), np.full(steps, 0.8 * np.sign(dot[0]))]
    frames = np.stack([picture(dot, arm) for arm in places[:-1]])
    success, clean = np.arange(steps) >= steps - 3, np.zeros((steps, 0), bool)
    return Episode(task, frames, states, actions.astype(np.float32), success, clean)


def demonstrations(count, shown=True, task="reach", seed=0):
    """Unless the goal is `shown`, the dot lies in a corner."""
    goals = np.random.default_rng(seed).uniform(-1, 1, (count, 2))
    return [demonstration(goal if shown else np.ones(2), goal, task) for goal in goals]


def fit(folder, episodes, encoder, monitor=SILENT):
    (write_dataset(folder / "demos", episodes, spec=SPEC) / layout.ORIGIN).unlink()
    make_policy(CHUNK, **vars(SPEC)).save(folder / "base")
    given = {"policy": str(folder / "base"), "encoder": encoder, "actions": KINDS}
    settings = LatentFitSettings(**given, steps=1, critic_steps=1)
    return fit_latent_world([folder / "demos"], settings, folder / "world", CPU, monitor=monitor)


@pytest.fixture(scope="module", autouse=True)
def _briefly():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prior, "STEPS", 300)
        patch.setattr(actor_critic, "COPYING_STEPS", 300)
        patch.setattr(train, "_require_usable", lambda *_: None)  # The base has never played.
        yield


@pytest.fixture(scope="module")
def guided(tiny_encoder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("prior")
    assert fit(folder, demonstrations(30), tiny_encoder).size.waypoints
    return folder


def halfway(world, pace=0.0, roll=0.0):
    """In fresh scenes. The base proposes the demonstrator's motion at a share of its `pace`."""
    frames = np.stack([picture(dot, dot / 2) for dot in FRESH])
    progress = 0.5 + pace * np.arange(1, world.model.config.chunk + 1) / STEPS
    proposal = np.pad(progress[:, None] * (FRESH * REACH)[:, None], ((0, 0), (0, 0), (0, 2)))
    state = np.c_[FRESH * REACH / 2, np.full(4, roll)]
    return inputs_of(world.encoder(torch.from_numpy(frames)), state, proposal, ["reach"] * 4)


def towards_the_dot(residuals):
    return residuals[:, :2].detach().numpy() * np.sign(FRESH)


def wanted_by_prior(world, inputs):
    return -world.model.prior_gaps(world.model.projection(inputs), torch.zeros(4, 4))


def trained(guided, out, **settings):
    run = RunFolder(out)
    settings = ResidualTrainSettings(world=guided / "world", **settings)
    train.train_residual(train.plan_residual(settings), run, CPU)
    return own_config(run.policy), run.policy, CPU


def test_the_prior_heads_for_a_dot_that_it_never_saw(guided):
    world = load_latent_world(guided / "world", CPU)
    inputs, projection = halfway(world), world.model.projection
    last = projection.waypoints.places(*projection.scene(inputs))[:, -1, :2]
    assert np.abs(last.numpy() / REACH - FRESH).max() < 0.15
    assert (towards_the_dot(wanted_by_prior(world, inputs)) > 0.15).all()


def test_the_prior_neither_steers_a_speed_nor_minds_a_joint_at_rest(guided):
    world = load_latent_world(guided / "world", CPU)
    wanted = wanted_by_prior(world, halfway(world))
    assert not wanted[:, 2:].any()
    assert torch.equal(wanted, wanted_by_prior(world, halfway(world, roll=0.088)))


def test_a_base_with_another_chunk_gets_a_prior_for_that_chunk(guided, tmp_path):
    make_policy(12, **vars(SPEC)).save(tmp_path / "base")
    world = load_latent_world(guided / "world", CPU)
    base = open_base(str(tmp_path / "base"), LatentFitSettings().vla, SPEC, "the arm")
    world = fitted_for(base, world, guided / "world", SILENT)
    assert abs(towards_the_dot(wanted_by_prior(world, halfway(world, pace=1))).mean()) < 0.2


@pytest.mark.parametrize(
    ("copying", "iterations", "weight"), [(300, 1, 0.3), (1, 50, 10), (300, 1, 0)]
)
def test_a_residual_copies_the_prior_and_is_drawn_to_it(
    guided, tmp_path, monkeypatch, copying, iterations, weight
):
    """The dynamics are untrained, so nothing else could teach it."""
    monkeypatch.setattr(actor_critic, "COPYING_STEPS", copying)
    settings = {"iterations": iterations, "prior": weight, "batch": 32, "imitation": 0}
    network = load_network(*trained(guided, tmp_path / "run", **settings, learning_rate=1e-3))
    latents = network.projection(halfway(load_latent_world(guided / "world", CPU)))
    assert (towards_the_dot(network.actor(latents)).mean() > 0.15) == (weight > 0)


def test_the_world_and_its_residual_read_live_frames_as_filmed(guided, tmp_path, monkeypatch):
    correction, subsampled = Correction(*trained(guided, tmp_path / "run", iterations=1)), []
    monkeypatch.setattr(image_encoder, "subsampled_chroma", lambda x: subsampled.append(x) or x)
    inputs = halfway(load_latent_world(guided / "world", CPU))
    frames = np.stack([picture(dot, dot) for dot in FRESH])
    seen = Observation(np.arange(4), frames, inputs.state.numpy(), ("reach",) * 4)
    correction(seen, inputs.proposal.numpy())
    assert list(map(len, subsampled)) == [4, 4]


@pytest.mark.parametrize(
    ("groups", "cause"),
    [
        ([(30, False, "reach")], "first frame explains 0%"),
        ([(30, True, "reach"), (12, False, "wave")], "first frame explains"),
        ([(30, True, "reach"), (4, True, "wave")], "'wave' has fewer than 5"),
        ([(1, True, f"reach {letter}") for letter in "abcdefghij"], "at most 9 tasks"),
    ],
)
def test_demonstrations_that_would_mislead_give_no_prior(groups, cause, tiny_encoder, tmp_path):
    said = []

    class Listener(Monitor):
        info = staticmethod(said.append)

    episodes = [one for seed, group in enumerate(groups) for one in demonstrations(*group, seed)]
    assert fit(tmp_path, episodes, tiny_encoder, Listener()).size.waypoints == 0
    assert load_latent_world(tmp_path / "world", CPU).model.prior is None
    assert any("do not guide" in line and cause in line for line in said)


def test_a_pause_moves_no_waypoint(guided):
    world, even = load_latent_world(guided / "world", CPU).model, np.linspace(0, 1, 20)
    paused = np.concatenate([np.zeros(30), even[:9], np.full(20, even[8]), even[9:]])
    episodes = [demonstration(FRESH[0], FRESH[0], progress=own) for own in (even, paused)]
    moving = moving_poses(episodes, world)
    plain, slow = (route_of(one, world, np.zeros(1, int), moving).places for one in episodes)
    assert torch.equal(plain, slow)
    assert np.allclose(plain[0, -1, :2], FRESH[0] * REACH)


@pytest.mark.parametrize("jitter", ["rare ticks", "noise"])
def test_a_jittering_joint_does_not_count_as_moving(guided, jitter):
    world, random = load_latent_world(guided / "world", CPU).model, np.random.default_rng(0)
    episodes = demonstrations(300)
    for episode in episodes:
        ticks = np.cumsum(random.random(len(episode)) < 0.01) % 2
        episode.states[:, 2] = random.normal(size=len(episode)) if jitter == "noise" else ticks
    assert moving_poses(episodes, world).tolist() == [1, 1, 0, 0]
