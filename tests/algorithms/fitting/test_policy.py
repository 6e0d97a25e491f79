"""Cloning the built-in policy."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scenes import DOT_ENV, dot_episode, make_policy, picture, write_dataset

from oneiro.algorithms.fitting import imitation
from oneiro.backend.noise import RowNoise
from oneiro.backend.weights import CPU
from oneiro.core.interfaces import Observation
from oneiro.data.dataset import Dataset
from oneiro.envs import registry
from oneiro.policies.loading import load_policy

QUICK = ("--steps", 150, "--shift", 0, "--size.hidden", 32, "--size.keypoints", 4, "--workers", 1)


def constant_episode(push, column=0, instruction="go", state=0.0, succeeded=True):
    episode = dot_episode(0, 8, success_at=7 if succeeded else None, counted=False)
    return replace(
        episode,
        instruction=instruction,
        frames=np.array([[picture(column, view) for view in (0, 1)]] * 8),
        states=np.full((8, 1), state, np.float32),
        actions=np.tile(np.float32([push, 0]), (8, 1)),
    )


def first_pushes(folder, episodes):
    seen = Observation(
        rows=np.arange(len(episodes)),
        frames=np.stack([episode.frames[0] for episode in episodes]),
        state=np.stack([episode.states[0] for episode in episodes]),
        instructions=tuple(episode.instruction for episode in episodes),
    )
    return load_policy(folder, torch.device("cpu")).act(seen)[:, 0, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cue", "flags", "told_apart"),
    [
        ({"column": 3}, (), True),
        ({"instruction": "come back"}, (), True),
        ({"state": 100.0}, ("--state",), True),
        ({"state": 100.0}, (), False),
    ],
    ids=["pixels", "instruction", "declared state", "undeclared state"],
)
def test_it_sees_what_a_real_policy_would(oneiro, tmp_path, cue, flags, told_apart):
    episodes = [constant_episode(0.5), constant_episode(-0.5, **cue)]
    data = write_dataset(tmp_path / "data", episodes)
    oneiro("fit", "policy", data, "--out", tmp_path / "policy", *QUICK, *flags)
    first, second = first_pushes(tmp_path / "policy", episodes)
    assert (first, second) == (
        pytest.approx((0.5, -0.5), abs=0.15) if told_apart else (first, first)
    )


@pytest.mark.slow
def test_it_can_clone_successes_alone_on_top_of_an_earlier_policy(oneiro, tmp_path):
    episodes = [constant_episode(0.5), *[constant_episode(-0.5, succeeded=False)] * 3]
    fit = "fit", "policy", write_dataset(tmp_path / "data", episodes), *QUICK
    oneiro(*fit, "--out", tmp_path / "all")
    assert first_pushes(tmp_path / "all", episodes)[0] < -0.3
    oneiro(
        *fit,
        "--out",
        tmp_path / "same",
        "--init",
        tmp_path / "all",
        "--successes-only",
        "--rate",
        1e-9,
    )
    assert first_pushes(tmp_path / "same", episodes)[0] < -0.3
    oneiro(*fit, "--out", tmp_path / "good", "--init", tmp_path / "all", "--successes-only")
    assert first_pushes(tmp_path / "good", episodes)[0] > 0.3


def test_a_delta_that_no_demonstration_moves_stays_exactly_zero_until_one_does(oneiro, tmp_path):
    idle = replace(constant_episode(0), actions=np.tile(np.float32([0, 1]), (8, 1)))
    still, moved = (
        write_dataset(tmp_path / name, [episode])
        for name, episode in (("idle", idle), ("pushing", constant_episode(0.5)))
    )
    line = "fit", "policy", *QUICK, "--steps", 2
    oneiro(*line, still, "--out", tmp_path / "a")
    policy = load_policy(tmp_path / "a", CPU)
    seen = Observation(np.arange(1), idle.frames[:1], None, ("go",))
    explored, trace = policy.sample(seen, 8, RowNoise(0, 1, CPU))
    assert policy.config.still == ("push",)
    for values in (policy.act(seen), explored, policy.log_prob(trace)):
        assert not values[..., 0].any()
        assert values[..., 1].all()

    oneiro(*line, moved, "--init", tmp_path / "a", "--out", tmp_path / "b")
    oneiro(*line, still, "--init", tmp_path / "b", "--out", tmp_path / "c")
    assert all(first_pushes(tmp_path / name, [idle]) != 0 for name in "bc")


def test_weights_can_be_read_by_whoever_can_read_the_rest(starter, tmp_path):
    load_policy(starter / "baseline", torch.device("cpu")).save(tmp_path)
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


def test_an_action_does_not_depend_on_the_batch(starter):
    policy = load_policy(starter / "baseline", torch.device("cpu"))
    frames = np.random.default_rng(0).integers(0, 256, (37, 1, 64, 64, 3), np.uint8)

    def act(rows):
        return policy.act(Observation(rows, frames[rows], None, ("go",) * len(rows)))

    alone = np.concatenate([act(np.array([row])) for row in range(37)])
    np.testing.assert_array_equal(act(np.arange(37)), alone)


def test_every_takes_the_frames_at_which_a_chunk_began(oneiro, tmp_path):
    data = write_dataset(tmp_path / "data", [dot_episode(0, 20, push_at=9), dot_episode(1, 8)])
    flags = "--out", tmp_path / "policy", "--steps", 1, "--every", 8, "--state"
    assert oneiro("fit", "policy", data, *flags)["frames"] == 4

    episode, policy = dot_episode(0, 20, push_at=9), make_policy()
    some, everything = (imitation.examples_of([episode], policy, [n], CPU) for n in (8, 1))
    assert all(some[name].equal(everything[name][::8]) for name in everything)


def test_by_default_each_dataset_is_cloned_at_its_own_players_chunk(oneiro, tmp_path, monkeypatch):
    monkeypatch.setitem(registry.FAMILIES, "dots", lambda *_: DOT_ENV)
    monkeypatch.chdir(tmp_path)
    make_policy(chunk=4).save(tmp_path / "player")
    lengths = []
    for name in ("player", "expert"):
        oneiro("collect", "dots", "--policy", name, "--episodes", 1, "--out", f"of-{name}")
        lengths.append(Dataset(tmp_path / f"of-{name}").frames)
    found = oneiro("fit", "policy", "of-player", "of-expert", "--steps", 1, "--out", "clone")
    assert found["frames"] == lengths[0] // 4 + lengths[1]


@pytest.mark.parametrize("limit", [0, 3])
def test_cloning_shifts_each_picture_whole_and_repeats_its_edges(limit):
    torch.manual_seed(0)
    frames = torch.randint(256, (5, 2, 6, 9, 3), dtype=torch.uint8)
    offsets = set()
    for before, after in zip(
        frames.flatten(0, 1), imitation._shift(frames, limit).flatten(0, 1), strict=True
    ):
        padded = np.pad(before, ((limit, limit), (limit, limit), (0, 0)), mode="edge")
        windows = np.lib.stride_tricks.sliding_window_view(padded, before.shape)
        (offset,) = np.argwhere((windows == after.numpy()).all(axis=(2, 3, 4, 5)))
        offsets.add(tuple(offset))
    assert (len(offsets) > 1) == (limit > 0)
