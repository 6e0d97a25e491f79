"""Action t takes frame t to frame t + 1, and a picture is the same way up everywhere."""

from contextlib import closing

import numpy as np
import pytest
import torch
from PIL import Image
from scenes import (
    DOT_ENV,
    REST,
    SPEC,
    TINY_SIZES,
    counters,
    dot_column,
    dot_episode,
    has_marked_corner,
    picture,
    stored,
    write_dataset,
)

from oneiro.core.interfaces import Scene
from oneiro.data.dataset import Dataset
from oneiro.data.starts import StartBatch
from oneiro.envs.real import RealEnv
from oneiro.rollout.collect import collect
from oneiro.rollout.settings import CollectSettings
from oneiro.world_model.video.config import SuccessRule
from oneiro.world_model.video.env import ImaginedEnv
from oneiro.world_model.video.imagination import Imagination
from oneiro.world_model.video.loading import load_world

CPU = torch.device("cpu")


@pytest.mark.parametrize("frames", ["png", "video"])
def test_collection_pairs_action_5_with_the_change_from_frame_5_to_6(tmp_path, frames):
    settings = CollectSettings(policy="expert", episodes=2, frames=frames)
    success, failure = collect(DOT_ENV, settings, tmp_path / "data").stream([0, 1])
    assert (len(success), len(failure)) == (16, 20)  # The chunk's end, and the step limit.
    assert success.success.argmax() == 11
    for episode in (success, failure):
        assert np.flatnonzero(episode.actions[:, 0]).tolist() == [5]
        assert episode.states[4:8, 0].tolist() == [0, 0, 2, 2]
        for view in (0, 1):
            assert [dot_column(f, view) for f in episode.frames[4:8, view]] == [0, 0, 2, 2]
            assert has_marked_corner(episode.frames[0, view])


def test_a_local_env_shows_the_marked_corner():
    with closing(RealEnv(DOT_ENV)) as env:
        assert has_marked_corner(env.reset([Scene(0, 0)]).frames[0, 0])


def test_a_start_holds_the_actions_that_led_to_its_memory():
    start = StartBatch.at(dot_episode(0, 24), 8, REST)
    assert [counters(frame)[1] for frame in start.frames[0, :, 0]] == [0, 5, 6, 7, 8]
    assert [dot_column(frame) for frame in start.frames[0, 1:, 0]] == [0, 2, 2, 2]
    assert start.actions[0, :, 0].tolist() == [0, 1, 0, 0]  # Action 5 stands beside frame 6.


@pytest.mark.parametrize("video", [False, True])
def test_windows_of_selected_episodes_match_imagination_and_stay_inside(dot_world, tmp_path, video):
    recorded = [dot_episode(n, length) for n, length in enumerate((12, 21, 10, 14))]
    episodes = list(Dataset(write_dataset(tmp_path, recorded, video)).stream([1, 3]))
    for number, episode in zip((1, 3), episodes, strict=True):
        expected = [(number, step) for step in range(len(recorded[number]))]
        assert [counters(frame) for frame in episode.frames[:, 1]] == expected

    world = load_world(dot_world, CPU)
    store = stored(world, episodes)
    places = {tuple(place) for place in store.places.tolist()}
    assert places == {(n, step) for n, e in enumerate(episodes) for step in range(len(e) - 8)}
    for number, step in places:
        episode, window = episodes[number], store.windows(*torch.tensor([[number], [step]]))
        start = StartBatch.at(episode, step, REST)
        clip = np.concatenate([start.frames[0], episode.frames[step + 1 : step + 9]])
        actions = np.concatenate([[REST], start.actions[0], episode.actions[step : step + 8]])
        torch.testing.assert_close(
            window.latents, world.encode(torch.tensor(clip[None])), atol=0.01, rtol=0.01
        )
        np.testing.assert_array_equal(window.actions[0], actions)


@pytest.fixture(scope="module")
def pushing_world(oneiro, tmp_path_factory):
    """Really trained, on episodes in which the push comes at any step or never."""
    folder = tmp_path_factory.mktemp("pushing")
    episodes = [
        dot_episode(n, 20, push_at=n % 23, success_at=n % 23, counted=False) for n in range(69)
    ]
    steps = "--codec-fit.steps", 250, "--dynamics-fit.steps", 500, "--head-fit.steps", 300
    write_dataset(folder / "data", episodes)
    oneiro("fit", "world", folder / "data", "--out", folder / "world", *TINY_SIZES, *steps)
    return folder / "world"


@pytest.mark.slow
@pytest.mark.parametrize("push_at", [5, 10])
def test_imagination_moves_the_dot_on_the_action_that_pushes(
    oneiro, pushing_world, tmp_path, push_at
):
    actions = np.zeros((14, 2))
    actions[push_at, 0] = 1
    np.save(tmp_path / "actions.npy", actions)
    Image.fromarray(np.vstack([picture(0, view) for view in (0, 1)])).save(tmp_path / "start.png")
    files = "--start", tmp_path / "start.png", "--actions", tmp_path / "actions.npy"
    oneiro("imagine", pushing_world, *files, "--out", tmp_path / "dream.npz")
    dream = np.load(tmp_path / "dream.npz")
    assert dream["frames"].shape == (14, 32, 16, 3)
    moved = np.arange(14) >= push_at  # Entry t is the frame after action t.
    for view, frames in enumerate(np.split(dream["frames"], 2, axis=1)):
        assert [dot_column(frame, view) for frame in frames] == (2 * moved).tolist()
        assert all(has_marked_corner(frame) for frame in frames)
    assert ((dream["success"] > 0.5) == moved).all()


@pytest.mark.slow
def test_a_policy_in_imagination_sees_the_latest_frame_the_right_way_up(pushing_world):
    env = ImaginedEnv(Imagination(load_world(pushing_world, CPU)), SuccessRule())
    first = env.reset(StartBatch.at(dot_episode(0, 20, counted=False), 0, SPEC.action.rest))
    actions = torch.zeros(1, 8, 2)
    actions[0, 7, 0] = 1
    later = env.step(actions).observation
    assert [dot_column(seen.frames[0, 0]) for seen in (first, later)] == [0, 2]
    assert all(has_marked_corner(seen.frames[0, 0]) for seen in (first, later))
