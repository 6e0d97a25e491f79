"""The RoboCasa adapter: RoboCasa's real task lists, and real robosuite with its mobile Panda."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from simulators import ROBOSUITE_PYTHON

from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Scene
from oneiro.envs.options import SimulatorOptions
from oneiro.envs.process import SimulatorProcess
from oneiro.envs.registry import find_env
from oneiro.envs.robocasa.spec import SPEC

pytestmark = pytest.mark.slow

CAMERA = "robot0_agentview_left"
LEFT_FINGER, BASE_X = map(SPEC.state.index, ("left_finger", "base_x"))


def acting(steps, **numbers):
    action = dict(zip(SPEC.action.names, SPEC.action.rest, strict=True)) | numbers
    return np.tile(np.float32(list(action.values())), (steps, 1))


@pytest.fixture(scope="module")
def target50(robocasa_stand_in):
    options = SimulatorOptions(python=robocasa_stand_in, split="pretrain", simulator_timeout=120)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RLDX_RESET_SEED", "7")
        return find_env("robocasa/Target50", options)


def process_of(kind, python=None, **arguments):
    arguments = kind.launch.arguments | {"tasks": ["OpenDrawer", "CloseFridge"]} | arguments
    launch = replace(kind.launch, arguments=arguments, python=python or kind.launch.python)
    return closing(SimulatorProcess(launch))


@pytest.fixture(scope="module")
def simulator(target50):
    with process_of(target50, split="target", reset_seed=None) as process:
        yield process


def test_each_listed_task_has_its_own_horizon(target50):
    horizons = {task.name: task.max_steps for task in target50.tasks}
    assert (len(horizons), horizons["robocasa/OpenDrawer"]) == (50, 750)
    assert (min(horizons.values()), target50.max_steps) == (450, 4350)
    assert sorted(target50.horizon(Scene(0, n)) for n in range(50)) == sorted(horizons.values())
    assert target50.versions.items() >= {("split", "pretrain"), ("robosuite", "1.5.2")}


def test_a_seed_repeats_its_scene_and_frames_stay_sound_after_resets(simulator):
    first = simulator.reset(Scene(5, 0), [CAMERA])
    cube = simulator.query("raw_obs")["cube_pos"]
    other = simulator.reset(Scene(5, 1), ())
    assert (first.instruction[-10:], other.instruction[-11:]) == ("OpenDrawer", "CloseFridge")
    assert np.abs(simulator.query("raw_obs")["cube_pos"] - cube).max() > 1e-3
    again = simulator.reset(Scene(5, 0), SPEC.cameras)
    assert (again.frames.shape, again.states.shape) == ((1, 3, 256, 256, 3), (1, 16))
    np.testing.assert_array_equal(again.states, first.states)
    np.testing.assert_array_equal(again.frames[0, 0], first.frames[0, 0])

    # The camera's transform finds the red cube in the policy's frame: upright, and not mirrored.
    size = {"camera_name": CAMERA, "height": 256, "width": 256}
    transform = simulator.query("get_camera_transform", **size)
    across, down, ahead, _ = np.linalg.inv(transform) @ [*cube, 1]
    row, column = int(down / ahead), int(across / ahead)
    red, green, _ = again.frames[0, 0, row, column].tolist()
    assert abs(column - 128) > 30
    assert red > 2 * green
    image, metres = simulator.query("render_camera", **size, depth=True)
    np.testing.assert_array_equal(image[::-1], again.frames[0, 0])
    assert metres[::-1][row, column] == pytest.approx(ahead, abs=0.04)
    assert simulator.query("get_camera_meta", **size)["intrinsic"][0, 2] == 128


def test_actions_have_robocasas_layout(simulator):
    assert SPEC.action.names.index("grip") == 6
    assert SPEC.action.names.index("torso") == 10
    start = simulator.reset(Scene(0, 0), ()).states[0]
    shut = simulator.run(acting(8, grip=1), ()).states[0]
    assert shut[LEFT_FINGER] < 0.005 < start[LEFT_FINGER]
    moved = simulator.run(acting(8, grip=1, base_dx=-1, base_mode=1), ()).states[0]
    assert moved[BASE_X] < shut[BASE_X] - 0.02
    with pytest.raises(OneiroError, match="12 numbers, not 7"):
        simulator.run(np.zeros((1, 7)), ())

    parts = {"base_mode": 11, "torso": [10], "base": [7, 8, 9], "right_gripper": 6}
    parts = {f"robot0_{name}": value for name, value in (parts | {"right": [*range(6)]}).items()}
    assert simulator.query("reassemble_env_action", parts=parts).tolist() == [*range(12)]
    with pytest.raises(OneiroError, match="'robot0_base', with 3"):
        simulator.query("reassemble_env_action", parts=parts | {"robot0_base": [1]})


def test_a_lift_shows_in_contact_progress_and_success(simulator):
    simulator.reset(Scene(0, 0), ())
    assert simulator.query("grasp_contact") == [False, None]
    for above, steps in ((0.08, 20), (0, 20)):
        for _ in range(steps):
            way = simulator.query("raw_obs")["gripper_to_cube_pos"] + [0, 0, above]
            dx, dy, dz = np.clip(15 * way, -1, 1)
            simulator.run(acting(1, dx=dx, dy=dy, dz=dz), ())
    assert not simulator.run(acting(8, grip=1), ()).success.any()
    assert simulator.query("grasp_contact") == [True, "cube"]
    assert not simulator.query("check_success")

    assert simulator.run(acting(8, grip=1, dz=1), ()).success[-1]
    assert simulator.query("check_success")
    assert simulator.query("last_step") == [1.0, False, {}]  # Success, but never `done`.
    progress = simulator.query("get_task_progress")
    assert progress.keys() == {"lift_needed", "height", "lifted"}
    assert progress["lifted"] is True
    text = simulator.query("get_success_criteria_text")
    assert "height > self.lift_needed" in text
    assert "def cube_height" in text
    meta = simulator.query("get_ep_meta")
    assert (meta["lang"][:4], meta["objects"], meta["pairs"][9]) == ("lift", "target", [10, 10])


def test_the_reset_seed_gives_every_episode_one_scene(target50):
    assert (target50.versions["reset_seed"], target50.init_state(Scene(3, 77))) == ("7", 0)
    with process_of(target50) as simulator:
        first, second = (simulator.reset(Scene(seed, 0), ()).states for seed in (1, 2))
        meta = simulator.query("get_ep_meta")
    np.testing.assert_array_equal(first, second)
    assert (meta["objects"], meta["layouts"], meta["pairs"]) == ("pretrain", -2, None)


def test_the_released_robosuite_is_named_as_too_old_for_the_real_kitchens(target50):
    too_old = pytest.raises(OneiroError, match=r"robosuite 1\.5\.2 is too old")
    with process_of(target50, str(ROBOSUITE_PYTHON)) as simulator, too_old:
        simulator.reset(Scene(0, 0), ())
