"""`oneiro.make_env` on each kind of world model, and the example that trains through it."""

import json
import re
import runpy
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium.vector import VectorEnv
from gymnasium.wrappers.vector import FlattenObservation, RecordEpisodeStatistics
from manual import ROOT, blocks
from reaching import write_base
from scenes import REST, WIDE_SPEC, dot_episode, widened

from oneiro import OneiroError, make_env
from oneiro.backend.noise import RowNoise
from oneiro.backend.weights import CPU
from oneiro.data.starts import StartBatch
from oneiro.integrations.wovr import released
from oneiro.world_model.video.codecs.config import CodecConfig, WanConfig
from oneiro.world_model.video.config import (
    RewardModelConfig,
    SamplerConfig,
    SuccessRule,
    WorldConfig,
)
from oneiro.world_model.video.env import ImaginedEnv
from oneiro.world_model.video.imagination import Imagination
from oneiro.world_model.video.loading import load_world
from oneiro.world_model.video.model import World

pytestmark = pytest.mark.filterwarnings("ignore:.*failed its audit")


@pytest.fixture(scope="module")
def latent(oneiro, reach, tiny_encoder, tmp_path_factory):
    """A latent world model of the reaching scene, whose episodes take four steps."""
    home = tmp_path_factory.mktemp("latent")
    given = "--policy", write_base(home / "base"), "--workers", 1
    oneiro(
        "collect", "reach", *given, "--episodes", 200, "--observe", "calls", "--noise", 0.2,
        "--vary-noise", "--frames", "png", "--out", home / "episodes",
    )  # fmt: skip
    oneiro(
        "fit", "world", home / "episodes", *given, "--kind", "latent", "--encoder", tiny_encoder,
        "--steps", 300, "--critic-steps", 2, "--batch", 64, "--out", home / "world",
    )  # fmt: skip
    return home / "world"


def play(env, steps, seed=0):
    """Each step's results, under random actions."""
    env.reset(seed=seed)
    env.action_space.seed(0)
    return [env.step(env.action_space.sample()) for _ in range(steps)]


def succeeding_on_push(rows, actions):
    return actions[:, 0, 0] > 0.5


def pushes(env, *rows):
    actions = np.zeros(env.action_space.shape, np.float32)
    actions[list(rows), :, 0] = 1
    return actions


def test_importing_the_package_imports_no_library():
    heavy = "{'torch', 'numpy', 'gymnasium'} & set(sys.modules)"
    code = f"import sys, oneiro; assert not {heavy}; assert set(oneiro.__all__) <= set(dir(oneiro))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dot_world", "latent", "bundle", "downloads"])
def test_every_kind_keeps_to_its_spaces_and_its_seed(kind, request):
    env = make_env(request.getfixturevalue(kind), num_envs=1 if kind == "bundle" else 2)
    assert isinstance(env, VectorEnv)
    observation, info = env.reset(seed=0)
    assert observation in env.observation_space
    assert all(isinstance(text, str) and text for text in info["instruction"])
    [(observation, reward, terminated, truncated, info)] = play(env, 1)
    assert observation in env.observation_space
    assert reward.shape == terminated.shape == truncated.shape == (env.num_envs,)
    if channels := env.robot.cost_channels:
        assert info["costs"].shape == (env.num_envs, len(channels))
        assert 0 <= info["costs"].min() <= info["cost"].max() == info["costs"].max() <= 1
    np.testing.assert_equal(play(env, 1)[0][0], observation)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dot_world", "latent"])
def test_a_seed_fixes_the_episodes_that_follow_too(kind, request):
    env = FlattenObservation(make_env(request.getfixturevalue(kind), num_envs=3))
    first, again, other = ([step[0] for step in play(env, 9, seed)] for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first[-1], other[-1])


@pytest.mark.slow
def test_a_finished_episode_is_reset_by_the_next_step(dot_world, head):
    head(succeeding_on_push)
    env = RecordEpisodeStatistics(make_env(dot_world, num_envs=2))
    assert env.single_action_space.shape == (4, 2)
    env.reset(seed=0)
    steps = [env.step(pushes(env, *([0] if number < 2 else []))) for number in range(8)]
    rewards, terminated, truncated = (np.array([s[n] for s in steps]) for n in (1, 2, 3))
    assert np.argwhere(rewards).tolist() == np.argwhere(terminated).tolist() == [[0, 0]]
    # An episode has 24 actions. The first row's second one begins after a step for its reset.
    assert np.argwhere(truncated).tolist() == [[5, 1], [7, 0]]
    assert steps[1][4]["cost"][0] == 0 < steps[1][4]["cost"][1]
    assert steps[7][4]["episode"]["l"][0] == 6


@pytest.mark.slow
def test_a_reset_within_the_step_keeps_the_last_observation(dot_world, head):
    head(succeeding_on_push)
    results = []
    for mode in ("NextStep", "SameStep"):
        env = make_env(dot_world, num_envs=2, autoreset_mode=mode)
        env.reset(seed=0)
        results.append(env.step(pushes(env, 1)))
    (last, *_), (shown, reward, _, _, info) = results
    assert reward.tolist() == info["_final_obs"].tolist() == info["success"].tolist() == [0, 1]
    assert info["final_info"]["success"][1]
    np.testing.assert_equal(info["final_obs"][1], {name: last[name][1] for name in last})
    assert np.array_equal(shown["left"][0], last["left"][0])
    assert not np.array_equal(shown["left"][1], last["left"][1])


@pytest.mark.slow
@pytest.mark.parametrize("codec", ["light", "wan", "plain wan"])
def test_a_restarted_row_is_a_new_episode_and_the_others_go_on(codec, dot_world, monkeypatch):
    monkeypatch.setattr(RowNoise, "normal", lambda _, rows, *shape: torch.ones(len(rows), *shape))
    episodes = [dot_episode(number, 24) for number in (1, 5, 19)]
    if codec == "light":
        world = load_world(dot_world, CPU)
    else:
        torch.manual_seed(0)
        parts = CodecConfig("wan", wan=WanConfig(8, 4, 4)), released.dynamics_config(32, 2, 1, 32)
        world = World.untrained(
            WorldConfig(WIDE_SPEC, 24, *parts, SamplerConfig(1), RewardModelConfig(8))
        )
        for parameter in world.requires_grad_(False).parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
        episodes = list(map(widened, episodes))
    kept, old, new = (StartBatch.at(episode, 8, REST) for episode in episodes)
    new = replace(new, instructions=("another task",))
    env = ImaginedEnv(Imagination(world, tuned=codec != "plain wan"), SuccessRule())
    env.drops_finished, actions = False, torch.full((2, 4, 2), 0.3)

    env.reset(StartBatch.joined([kept, new]))
    first, second = env.step(actions), env.step(actions)
    env.reset(StartBatch.joined([kept, old]))
    env.step(actions)
    env.restart(np.array([1]), new)
    found = env.step(actions)
    for row, expected in enumerate([second, first]):
        difference = found.observation.frames[row].int() - expected.observation.frames[row].int()
        assert difference.abs().max() <= 1
        assert difference.float().abs().mean() < 0.01
        torch.testing.assert_close(found.costs[row], expected.costs[row], atol=1e-3, rtol=0)
    assert found.observation.instructions == first.observation.instructions


@pytest.mark.slow
def test_the_users_reward_sees_each_transition_and_no_reset(dot_world, head):
    head(succeeding_on_push)
    seen = []

    def reward(observation, action, next_observation, info):
        seen.append((observation, next_observation))
        return action[:, 0, 0] + 10 * info["success"] - 0.5

    env = make_env(dot_world, 2, reward, chunk=8)
    first, _ = env.reset(seed=0)
    last, rewards, *_ = env.step(pushes(env, 0))
    assert rewards.tolist() == [10.5, -0.5]
    np.testing.assert_equal(seen, [(first, last)])
    assert env.step(pushes(env, 0))[1].tolist() == [0, -0.5]


@pytest.mark.slow
def test_a_latent_world_imagines_the_bases_real_success_rate(latent):
    env = make_env(latent, num_envs=1000)
    env.reset(seed=0)
    steps = [env.step(np.zeros((1000, 2))) for _ in range(4)]
    assert sum(step[2] | step[3] for step in steps).min() == 1
    # The hand stays put, and the dot lies within its reach in 3 scenes of 10.
    assert sum(step[1] for step in steps).mean() == pytest.approx(0.3, abs=0.12)
    env.reset(seed=0)
    left = [env.step(np.tile([-1, 0], (1000, 1))) for _ in range(2)]
    assert left[1][4]["cost"].mean() > steps[1][4]["cost"].mean() + 0.3


@pytest.mark.slow
def test_bad_arguments_are_refused_with_a_remedy(dot_world, latent, tmp_path):
    baseless = shutil.copytree(latent, tmp_path / "baseless")
    config = json.loads((latent / "world.json").read_text())
    (baseless / "world.json").write_text(json.dumps(config | {"base": None}))
    for world, arguments, remedy in [
        (None, {}, "Give a string or a path"),
        (tmp_path, {}, "Give a folder written by"),
        (dot_world, {"num_envs": 0}, "at least 1"),
        (dot_world, {"num_envs": 2.0}, "whole number"),
        (dot_world, {"reward": 1.0}, "Give a function"),
        (dot_world, {"reward": lambda observation: 0}, "next_observation, info"),
        (dot_world, {"chunk": 6}, "multiple of 4"),
        (dot_world, {"starts": tmp_path}, "oneiro keyframes"),
        (dot_world, {"autoreset_mode": "Disabled"}, "'NextStep' or 'SameStep'"),
        (dot_world, {"device": "tpu"}, "Use auto, cpu"),
        (latent, {"chunk": 8}, "Leave chunk out"),
        (latent, {"starts": tmp_path}, "Leave starts out"),
        (baseless, {}, "--policy"),
    ]:
        with pytest.raises(OneiroError, match=remedy):
            make_env(world, **arguments)


@pytest.mark.slow
def test_bad_calls_are_refused_with_a_remedy(latent):
    env, still = make_env(latent, 3, reward=lambda *transition: 1.0), np.zeros((3, 2))
    with pytest.raises(OneiroError, match=r"Call reset\(\)"):
        env.step(still)
    with pytest.raises(OneiroError, match="at least 0"):
        env.reset(seed=-1)
    env.reset()
    for actions in (still[0], still + np.nan, "left"):
        with pytest.raises(OneiroError, match=r"actions .* shape \(3, 2\)"):
            env.step(actions)
    with pytest.raises(OneiroError, match=r"reward function .* shape \(3,\)"):
        env.step(still)
    env.close()
    with pytest.raises(OneiroError, match="Make another"):
        env.reset()


@pytest.mark.slow
def test_the_manuals_programs_run(starter, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(starter / "safe", "demo")
    names = {}
    for program in blocks("python.md", "python"):
        if "oneiro.train(" not in program:  # test_commands.py runs that one, smaller.
            exec(program, names)
    assert (names["chunk"].shape, names["rewards"].shape) == ((8, 4), (8,))


@pytest.mark.slow
def test_stable_baselines3_raises_the_imagined_return(latent, monkeypatch, capsys):
    pytest.importorskip("stable_baselines3", reason="needs Stable-Baselines3, of the extra `dev`")
    monkeypatch.setattr(sys, "argv", ["example", str(latent)])
    runpy.run_path(str(ROOT / "examples/train_with_sb3.py"), run_name="__main__")
    before, after = map(float, re.findall(r"\d\.\d\d", capsys.readouterr().out))
    assert after > before + 0.15
