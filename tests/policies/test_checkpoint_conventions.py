"""What a checkpoint does not say is asked for, and what it says is held against the robot."""

import json
from dataclasses import replace

import numpy as np
import pytest
from checkpoints import acts, oft_checkpoint, openpi_checkpoint
from hypothesis import given
from hypothesis import strategies as st

from oneiro.backend.weights import CPU
from oneiro.core.errors import OneiroError
from oneiro.core.libero import LIBERO_ENV
from oneiro.core.spec import ActionSpec
from oneiro.core.vla import VlaOptions
from oneiro.policies.frozen import open_frozen
from oneiro.policies.loading import load_policy, open_policy
from oneiro.policies.vla.conventions import (
    Conventions,
    questions,
    require_familiar,
    require_plausible,
)

pytest.importorskip("tokenizers", reason="needs the extra `vla`")

JOINTS = (*(f"joint_{n}" for n in range(6)), "gripper")
POSE = np.array([1.5, -1.4, 1.6, -1.7, -1.6, 0.0, 0.4])
POSES = POSE - 0.4, POSE + 0.4
OFFSETS = [-0.2] * 6 + [0.0], [0.2] * 6 + [0.8]
ARM = replace(
    LIBERO_ENV,
    state=JOINTS,
    action=ActionSpec(JOINTS, ("absolute",) * 7, (0.0,) * 7, (-3.2,) * 7, (3.2,) * 7, False, True),
)
UNNAMED = replace(ARM, state=tuple("abcdefg"), action=replace(ARM.action, rests_at_pose=False))
UNSTATED = replace(ARM, action=replace(LIBERO_ENV.action, assumed=True))
TOLD = VlaOptions(prompt="plain", horizon=10)
JOINTS_ONLY = (True,) * 6 + (False,)


def refusal(folder, options, robot):
    with pytest.raises(OneiroError) as caught:
        open_policy(folder, options, robot)
    return str(caught.value)


@pytest.mark.parametrize("robot", [ARM, UNNAMED, UNSTATED])
def test_all_that_openpi_keeps_in_its_config_is_asked_for_at_once(tmp_path, robot):
    folder = openpi_checkpoint(tmp_path, OFFSETS, POSES)
    asked = refusal(folder, VlaOptions(), robot)
    assert all(f"--vla.{flag}" in asked for flag in ("prompt", "horizon", "relative"))
    assert "True True True True True True False" in asked
    assert "--vla.prompt" not in refusal(folder, TOLD, robot)


def test_without_a_robot_it_is_described_but_neither_run_nor_exported(oneiro, tmp_path):
    folder = openpi_checkpoint(tmp_path / "policy", OFFSETS, POSES)
    assert "--vla.relative" in oneiro("inspect", folder)["warnings"][-1]
    assert "--vla.horizon" in oneiro.refuses("export", folder, "--out", tmp_path / "out")
    with pytest.raises(OneiroError, match=r"--vla\.prompt"):
        load_policy(folder, CPU)


def test_offsets_are_added_to_the_state_and_the_answer_is_remembered(tmp_path):
    folder = openpi_checkpoint(tmp_path / "policy", OFFSETS, POSES)
    policy = open_policy(folder, replace(TOLD, relative=JOINTS_ONLY), ARM).load(CPU)
    offsets = acts(open_policy(folder, TOLD, LIBERO_ENV).load(CPU))
    np.testing.assert_allclose(acts(policy, POSE), offsets + POSE * JOINTS_ONLY, atol=1e-5)
    policy.save(tmp_path / "trained")
    np.testing.assert_allclose(
        acts(load_policy(tmp_path / "trained", CPU), POSE), acts(policy, POSE)
    )


def test_statistics_that_are_the_states_own_show_absolute_targets(tmp_path):
    files = open_policy(openpi_checkpoint(tmp_path, POSES, POSES), TOLD, ARM)
    assert files.checkpoint_spec.relative is None


@pytest.mark.parametrize(
    ("actions", "relative", "robot", "expected"),
    [
        (OFFSETS, (False,), ARM, "joint_0 spans -0.2 to 0.2, as an offset would"),
        (OFFSETS, (False,), UNNAMED, "as an offset would"),
        (OFFSETS, (True,) * 4 + (False,) * 3, ARM, "joint_4 spans"),
        (POSES, JOINTS_ONLY, ARM, "which an offset from the state would not"),
        (POSES, None, LIBERO_ENV, "the robot takes deltas"),
        (np.degrees(POSES), (False,), ARM, "same units"),
        (OFFSETS, (True, False), ARM, "has 2 values"),
    ],
)
def test_statistics_that_contradict_the_robot_are_refused(
    tmp_path, actions, relative, robot, expected
):
    folder = openpi_checkpoint(tmp_path, actions, POSES)
    assert expected in refusal(folder, replace(TOLD, relative=relative), robot)


@pytest.mark.parametrize("joint", [0, 5])
def test_offsets_of_a_joint_that_sags_are_still_offsets(joint):
    actions, state = np.array(OFFSETS), np.array(POSES)
    actions[:, joint], state[:, joint] = (0.003, 0.009), POSE[joint] + np.array([0, 0.005])
    require_plausible(Conventions(actions, state, np.array(JOINTS_ONLY)), ARM, "it")
    (asked,) = questions(Conventions(actions, state, may_be_relative=True), ARM)
    assert "True True True True True True False" in asked
    sent_as_target = np.array(JOINTS_ONLY) & (np.arange(7) != 0)
    with pytest.raises(OneiroError, match="as an offset would"):
        require_plausible(Conventions(actions, state, sent_as_target), ARM, "it")


def test_no_action_is_given_for_a_state_in_other_units(tmp_path):
    policy = open_frozen(str(openpi_checkpoint(tmp_path, POSES, POSES)), TOLD, ARM).load("cpu")
    with pytest.raises(OneiroError, match="No action was sent"):
        acts(policy, np.degrees(POSE))
    assert acts(policy, POSE).shape == (2, 8, 7)


def test_only_liberos_checkpoints_get_liberos_conventions(tmp_path):
    folder = openpi_checkpoint(tmp_path / "pi05")
    found = open_policy(folder, offered=LIBERO_ENV).config.vla
    assert (found.prompt, found.horizon) == ("plain", 10)
    assert "LIBERO's deltas" in refusal(folder, VlaOptions(relative=(False,)), ARM)
    (folder / "config.json").write_text(json.dumps({"action_horizon": 50, "precision": "float32"}))
    assert "--vla.horizon" in refusal(folder, VlaOptions(), LIBERO_ENV)

    assert "LIBERO's deltas" in refusal(oft_checkpoint(tmp_path / "libero"), VlaOptions(), ARM)
    asked = refusal(oft_checkpoint(tmp_path / "oft", "my_arm", POSES), VlaOptions(), ARM)
    assert "--vla.chunk" in asked
    assert "--vla.flip-gripper" in asked


@pytest.mark.slow
def test_an_arm_is_driven_only_once_the_offsets_are_stated(oneiro, tmp_path):
    offsets, poses = ([-0.1] * 4, [0.1] * 4), ([-18, -11, 1.4, 0], [18, 11, 13, 7.2])
    folder = openpi_checkpoint(tmp_path / "policy", offsets, poses)
    words = (
        *("collect", "tabletop/arm", "--policy", folder, "--out", tmp_path / "data"),
        *("--episodes", 1, "--workers", 1, "--vla.cameras", "front"),
        *("--vla.prompt", "state", "--vla.horizon", 50, "--vla.chunk", 50),
    )
    assert "--vla.relative" in oneiro.refuses(*words)
    assert "contradict the robot" in oneiro.refuses(*words, "--vla.relative", False)
    assert not (tmp_path / "data").exists()
    assert oneiro(*words, "--vla.relative", True)["episodes"] == 1


@given(st.integers(0, 2**32 - 1), st.integers(2, 14), st.booleans())
def test_the_statistics_of_an_arms_own_motion_never_contradict_it(seed, size, as_offsets):
    generator, names = np.random.default_rng(seed), tuple(map(str, range(size)))
    centre, reach = generator.uniform(-2, 2, size), generator.uniform(0.01, 1, size)
    phases = np.arange(300)[:, None] * generator.uniform(0.05, 0.2, size)
    poses = centre + reach * np.sin(phases)  # [T, D]
    actions = poses[3:] - poses[:-3] * as_offsets
    action = ActionSpec(names, ("absolute",) * size, (0.0,) * size, (-3.0,) * size, (3.0,) * size)
    robot = replace(ARM, state=names, action=action)
    ranges = [np.quantile(values, (0.01, 0.99), axis=0) for values in (actions, poses)]
    require_plausible(Conventions(*ranges, np.full(size, as_offsets)), robot, "it")
    require_familiar(Conventions(*ranges), poses, "it")
    assert bool(questions(Conventions(*ranges, may_be_relative=True), robot)) == as_offsets
