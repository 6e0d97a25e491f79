"""Gymnasium envs as they come: ids, ranges, kinds of action, rewards and instructions."""

from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from servers import Log, serving
from simulators import STAND_INS

from oneiro.algorithms.residual.latent_world import fit_latent_world
from oneiro.algorithms.residual.settings import LatentFitSettings
from oneiro.backend.weights import CPU
from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Observation, Scene
from oneiro.core.naming import naming
from oneiro.core.records import from_plain, to_plain
from oneiro.core.spec import Spec
from oneiro.data.dataset import Dataset
from oneiro.envs.gym.making import make_env
from oneiro.envs.gym.reading import read_actions, read_reward
from oneiro.envs.gym.simulator import GymEnv
from oneiro.envs.kind import EnvKind
from oneiro.envs.registry import find_env
from oneiro.rollout.actors import is_scripted, open_player
from oneiro.rollout.collect import collect
from oneiro.rollout.random_policy import random_actor
from oneiro.rollout.settings import CollectSettings
from oneiro.serving.env.server import env_server
from oneiro.serving.settings import EnvServerSettings
from oneiro.world_model.latent.folder import load_latent_world

pytest.importorskip("gymnasium", reason="needs Gymnasium")

ONE = "--episodes", 1, "--workers", 1


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.syspath_prepend(STAND_INS)


def actions_of(low, high, **metadata):
    return read_actions(SimpleNamespace(low=low, high=high), metadata, (), "env")


def in_this_process(name):
    """As `find_env` would give it, but quickly."""
    told = GymEnv(name, []).describe()
    spec, simulator = from_plain(Spec, told["spec"], name), (name, [], None, told["spec"])
    kind = EnvKind(name, spec, told["max_steps"], lambda: GymEnv(*simulator), {}, imported=True)
    return replace(kind, has_pose=told["has_pose"])


def record(kind, out, resume=False, **settings):
    settings = {"policy": "random", "episodes": 1, "frames": "png"} | settings
    return collect(kind, CollectSettings(**settings), out, resume=resume)


def column(dataset, name):
    paths = dict.fromkeys(entry.data_path for entry in dataset.entries)
    return [value for path in paths for value in pq.read_table(path)[name].to_pylist()]


def test_absolute_targets_are_as_with_the_flag():
    box, names = ([-3, 0, 0], [1, 2, 1]), ["lift", "elbow", "gripper"]
    stated = actions_of(*box, action_names=names, action_kinds=["absolute"] * 3)
    unstated = actions_of([-1] * 3, [1] * 3, action_names=names)
    assert stated == replace(unstated, low=stated.low, high=stated.high).stated_as(["absolute"])
    assert stated.rest == (-1, 1, 0.5)
    assert stated.is_gripper.tolist() == [False, False, True]


@pytest.mark.parametrize(
    ("low", "high", "kinds", "grippers", "rest"),
    [
        ([0, 0], [512, 512], "aa", "..", (256, 256)),
        ([-9, 10], [-1, 20], "aa", "..", (-5, 15)),
        ([-1, -1, 0], [1, 1, 1], "dda", "..g", (0, 0, 0)),
        ([-1, 0], [1, 0], "dd", "..", (0, 0)),
    ],
)
def test_a_number_that_cannot_go_both_ways_is_a_target(low, high, kinds, grippers, rest):
    action = actions_of(low, high)
    assert "".join(kind[0] for kind in action.kinds) == kinds
    assert "".join(".g"[int(flag)] for flag in action.is_gripper) == grippers
    assert action.rest == rest
    assert set(actions_of(low, high, action_kinds=["delta"] * len(low)).kinds) == {"delta"}


@given(st.lists(st.tuples(*[st.floats(-3, 3, width=32)] * 2), min_size=1, max_size=8))
def test_noise_takes_no_action_further_out_and_a_range_can_cover_them_all(pairs):
    action, (given, change) = actions_of([-1], [0.1]), np.float32(pairs).T[..., None]
    np.testing.assert_array_equal(action.nudged(given, 0 * change), given)
    moved = action.nudged(given, change)
    np.testing.assert_array_equal(action.clip(moved), action.clip(given + change))
    assert (abs(moved - action.clip(moved)) <= abs(given - action.clip(given))).all()
    np.testing.assert_array_equal(action.covering(given).clip(given), given)
    assert action.covering(action.clip(given)) == action


@pytest.mark.parametrize("name", ["joints:pixels", "joints:unstated"])
def test_a_replay_that_outlasts_its_script_stays_where_it_is(name, tmp_path, monkeypatch):
    import joints

    def succeeding_once(self, action, step=joints.Joints.step):
        self.goal_step = 99 if tried else 16
        reply = step(self, action)
        tried.extend([True] * reply[4]["success"])
        return reply

    tried = []
    monkeypatch.setattr(joints.Joints, "step", succeeding_once)
    monkeypatch.setattr(joints, "unstated", lambda: joints.make(low=-3, high=3), raising=False)
    kind = in_this_process(name).lasting(30)
    settings = {"policy": "expert", "replays": 1, "replay_noise": (0.0,)}
    original, replay = record(kind, tmp_path / "data", **settings).stream([0, 1])
    assert (len(original), len(replay)) == (16, 30)
    assert (replay.actions[16:] == original.actions[-1]).all()


@pytest.mark.slow
def test_actions_beyond_the_declared_range_reach_the_env_and_a_clone(oneiro, tmp_path):
    env, data = "joints:overreaching", tmp_path / "data"
    oneiro("collect", env, "--policy", "holder:deaf", *ONE, "--out", data)
    (episode,) = Dataset(data).stream([0])
    assert episode.states.min() >= 1.5
    assert (episode.states == episode.states[0]).all()

    oneiro(
        "collect", env, "--policy", "holder:deaf", *ONE, "--episodes", 4, "--out", data, "--resume"
    )
    assert (Dataset(data).spec.action.high == np.max(column(Dataset(data), "action"), 0)).all()
    small = "--steps", 2, "--batch", 4, "--workers", 1, "--state"
    oneiro("fit", "policy", data, *small, "--out", tmp_path / "clone")
    oneiro("collect", env, "--policy", tmp_path / "clone", *ONE, "--out", tmp_path / "again")
    assert np.max(column(Dataset(tmp_path / "again"), "action")) > 1.2


@pytest.mark.slow
def test_actions_beyond_the_declared_range_are_no_residual(tiny_encoder, tmp_path):
    kind, base = in_this_process("joints:overreaching"), "holder:deaf"
    with naming([base]):
        data = record(kind, tmp_path / "data", policy=base, episodes=12).root
    (data / "success.csv").write_text("".join(f"{n},{n % 2}\n" for n in range(12)))
    brief = {"steps": 1, "critic_steps": 1, "batch": 2}
    settings = LatentFitSettings(policy=base, encoder=tiny_encoder, **brief)
    with naming([base]):
        fit_latent_world([data], settings, tmp_path / "world", CPU, robot=kind.spec)
    assert not load_latent_world(tmp_path / "world", CPU).data.residuals.any()


@pytest.mark.slow
def test_a_served_envs_rewards_and_unclipped_actions_are_recorded(tmp_path):
    server = env_server(find_env("joints:overreaching"), EnvServerSettings(), Log())
    with serving(server) as url:
        dataset = record(find_env(url), tmp_path / "data", policy="expert")
    assert column(dataset, "next.reward") == [n / 8 for n in range(1, 13)]
    assert np.min(column(dataset, "observation.state")) > 1


@pytest.mark.parametrize(("start", "steps"), [(400, 1), (4000, 0)])
def test_learning_an_arms_form_does_not_move_it(start, steps, monkeypatch):
    import joints

    env = joints.make(low=0, high=512, start=start)
    monkeypatch.setattr(joints, "pixels", lambda: env)
    GymEnv("joints:pixels", []).describe()
    assert env.steps == steps
    assert env.pose.min() >= start


@pytest.mark.parametrize(
    ("metadata", "steps"),
    [
        ({}, 0),
        ({"state_names": ["x", "y", "lift", "other"]}, 0),
        ({"state_names": ["x", "y", "lift", "elbow"]}, 1),
        ({"rest_action": [0, 0]}, 1),
    ],
)
def test_an_arm_whose_pose_is_unknown_is_neither_probed_nor_moved_at_random(
    metadata, steps, monkeypatch
):
    import gymnasium
    import joints

    named = {"action_kinds": ["absolute"] * 2, "action_names": ["lift", "elbow"]}
    env = joints.make(start=0, **named, **metadata)
    with_hand = gymnasium.wrappers.TransformObservation(
        env, lambda pose: {"hand": np.ones(2), "joints": pose}, None
    )
    monkeypatch.setattr(joints, "pixels", lambda: with_hand)
    kind = in_this_process("joints:pixels")
    assert (env.steps, env.pose.any()) == (steps, False)
    with nullcontext() if steps else pytest.raises(OneiroError, match="`rest_action`"):
        open_player("random", kind, "cpu")


@pytest.mark.slow
def test_a_registered_id_is_recorded_and_scored_with_random_actions(oneiro, tmp_path):
    name = "joints/Joints-v0"
    summary = oneiro("collect", name, "--policy", "random", *ONE, "--out", tmp_path / "data")
    assert "mujoco" not in Dataset(tmp_path / "data").origin.settings["versions"]
    assert (summary["frames"], summary["success"]) == (6, 0)
    assert column(Dataset(tmp_path / "data"), "next.reward") == [n / 8 for n in range(1, 7)]
    longer = "--max-steps", 99, "--policy", "expert", "--baseline", "random"
    assert oneiro("eval", name, *longer, *ONE)["success"] == 1


def test_an_id_may_name_the_module_that_registers_it():
    made = make_env("joints:Bare-v1")
    assert (made.env.render_mode, made.known.metadata) == ("rgb_array", {"max_episode_steps": 5})


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("joints:vector", r"a vector env \(SyncVectorEnv\)"),
        ("joints/Joint-v0", "does not know joints/Joint-v0.*Joints"),
        ("no_such_package/Task-v0", "Install its package"),
        ("no_such_package:Task-v0", "No module named 'no_such_package'"),
    ],
)
def test_what_cannot_be_made_is_named(name, message):
    with pytest.raises(OneiroError, match=message):
        make_env(name)


@pytest.mark.parametrize("name", ["joints/Joints-v0", "joints:Bare-v1", "Pendulum-v1"])
def test_only_the_command_line_may_name_an_id(name):
    with naming(["improve", "recipe.toml"]), pytest.raises(OneiroError, match="only the command"):
        find_env(name)


@pytest.mark.slow
def test_a_policy_that_reads_an_instruction_is_never_given_the_envs_name(
    oneiro, tmp_path, monkeypatch
):
    monkeypatch.setenv("HOLDER_HEARD", str(heard := tmp_path / "heard"))
    words = "eval", "joints:make", "--policy", "holder:listening", *ONE
    assert "reads an instruction, and joints:make states none" in oneiro.refuses(*words)
    assert not heard.exists()
    result = oneiro(*words, "--instruction", "hold still")
    assert heard.read_text() == result["protocol"]["versions"]["instruction"] == "hold still"
    assert "states its own" in oneiro.refuses("eval", "tabletop", *words[2:], "--instruction", "x")


@pytest.mark.slow
def test_a_clone_is_asked_for_the_instruction_that_it_was_fitted_with(oneiro, tmp_path):
    told, data, clone = ("--instruction", "wave"), tmp_path / "data", tmp_path / "clone"
    oneiro("collect", "joints:make", "--policy", "expert", *ONE, *told, "--out", data)
    assert Dataset(data).tasks == ("wave",)
    oneiro("fit", "policy", data, "--steps", 1, "--batch", 2, "--workers", 1, "--out", clone)
    assert "--instruction" in oneiro.refuses("eval", "joints:make", "--policy", clone, *ONE)


def test_a_collection_without_rewards_or_a_pose_resumes_as_it_began(tmp_path):
    kind = in_this_process("joints:pixels")
    as_deltas = {"kinds": ("delta",) * 2, "rest": (0.0, 0.0), "rests_at_pose": False}
    action = replace(kind.spec.action, assumed=True, **as_deltas)

    class Unpaid(GymEnv):
        reward = property(lambda self: None, lambda self, value: None)

    earlier = replace(
        kind,
        spec=replace(kind.spec, action=action),
        make_simulator=lambda: Unpaid(kind.name, [], None, to_plain(kind.spec)),
    )
    record(earlier, tmp_path / "data")
    dataset = record(kind, tmp_path / "data", resume=True, episodes=2)
    first, second = (pq.read_schema(entry.data_path) for entry in dataset.entries)
    assert first == second
    assert "next.reward" not in {*first.names, *dataset.info.features}


def test_a_reward_that_is_not_one_number_stops_nothing():
    assert read_reward(np.float32([0.5])) == 0.5
    assert np.isnan([read_reward(odd) for odd in (None, [1, 2], "much", {})]).all()


def test_random_actions_depend_on_the_scene_alone_and_targets_do_not_jump():
    names = ["lift", "elbow", "gripper"]
    action = actions_of([-3] * 3, [3] * 3, action_names=names, action_kinds=["absolute"] * 3)
    spec = Spec((), 8, 8, action, 50.0, state=("elbow", "lift"))

    def played(*numbers):
        act, rows = random_actor(spec, [Scene(0, n) for n in numbers], 50), np.arange(len(numbers))
        return act(Observation(rows, np.zeros(0), np.tile([2.0, -1.0], (len(rows), 1)), ()))

    first, second = played(4, 7)
    np.testing.assert_array_equal(played(7)[0], second)
    assert (first != second).all()
    assert np.abs(np.diff(first[:, :2], axis=0, prepend=[[-1, 2]])).max() < 0.5
    assert np.ptp(first[:, 2]) > 4


def test_a_policys_folder_may_be_called_random(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "random/meta").mkdir(parents=True)
    assert is_scripted("random")
    (tmp_path / "random/model.safetensors").touch()
    assert not is_scripted("random")
