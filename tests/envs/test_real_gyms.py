"""The real gym-pusht and gym-aloha, as `.ci/gyms` installs them."""

import os
import subprocess

import numpy as np
import pyarrow.parquet as pq
import pytest
from places import SUPPORT
from simulators import GYMS_PYTHON, HOME

from oneiro.data.dataset import Dataset
from oneiro.envs.options import SimulatorOptions
from oneiro.envs.registry import find_env
from oneiro.rollout.collect import collect
from oneiro.rollout.settings import CollectSettings

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (HOME / "gyms/installed").is_file(),
        reason="needs gym-pusht and gym-aloha, which .ci/gyms installs",
    ),
]


def recorded_as_played_directly(name, seed, steps, folder):
    """Records random actions, and requires that the env alone does just the same with them."""
    kind = find_env(name, SimulatorOptions(python=GYMS_PYTHON, simulator_timeout=120))
    assert (kind.max_steps, kind.warnings) == (300, ())
    settings = CollectSettings(policy="random", episodes=1, seed=seed, frames="png")
    dataset = collect(kind.lasting(steps), settings, folder / "data")
    (episode,) = dataset.stream([0])
    assert len(episode) == steps

    np.save(folder / "actions.npy", episode.actions)
    program = SUPPORT / "gym_user.py"
    words = name, str(seed), folder / "actions.npy", folder / "direct.npz"
    subprocess.run([GYMS_PYTHON, program, *words], env=os.environ | kind.launch.environ, check=True)
    direct = np.load(folder / "direct.npz")
    rewards = pq.read_table(dataset.entries[0].data_path)["next.reward"].to_numpy()
    np.testing.assert_array_equal(episode.states, direct["states"].astype(np.float32))
    np.testing.assert_array_equal(episode.frames[:, 0], direct["frames"])
    np.testing.assert_array_equal(rewards, direct["rewards"].astype(np.float32))
    np.testing.assert_array_equal(episode.success, direct["success"])
    return dataset, episode, rewards


def test_pusht_runs_as_it_does_alone_and_its_dense_reward_is_kept(tmp_path):
    dataset, episode, rewards = recorded_as_played_directly("gym_pusht/PushT-v0", 6, 120, tmp_path)
    assert len(set(rewards)) > 2
    assert not episode.succeeded
    assert Dataset(dataset.root).success_source == "next.success"
    assert dataset.info.camera_keys == ["observation.image"]
    assert dataset.spec.action.rests_at_pose
    assert np.abs(episode.actions[0] - episode.states[0]).max() < 100


def test_aloha_runs_as_it_does_alone_beyond_the_range_that_it_declares(tmp_path):
    name = "gym_aloha/AlohaTransferCube-v0"
    dataset, episode, _ = recorded_as_played_directly(name, 3, 3, tmp_path)
    action = dataset.spec.action
    assert episode.actions[:, action.names.index("left_elbow")].min() > 1
    assert np.flatnonzero(action.is_gripper).tolist() == [6, 13]
    assert "renderer" in dataset.origin.settings["versions"]
