"""The real Meta-World, as `oneiro setup metaworld` installs it."""

import json
import os
import subprocess
from contextlib import closing

import numpy as np
import pytest
from places import ROOT, SUPPORT

from oneiro.core.interfaces import Scene
from oneiro.data.dataset import Dataset
from oneiro.envs.real import RealEnv
from oneiro.envs.registry import find_env

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("metaworld")]


def test_all_fifty_tasks_run_as_the_package_does_and_their_experts_succeed(metaworld):
    drawn = "box-close", "soccer"
    environ = os.environ | {"PYTHONPATH": str(ROOT / "src"), "MUJOCO_GL": "egl"}
    command = [metaworld, SUPPORT / "metaworld_user.py", *drawn]
    done = subprocess.run(command, env=environ, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert len(found) == 50
    assert all(task["same_physics"] and task["same_success"] for task in found.values())
    assert sum(task["success"] for task in found.values()) >= 45
    assert [found[task]["pixel_error"] for task in drawn] == [0, 0]


def test_a_scene_is_the_same_in_any_batch_and_process():
    kind, scenes = find_env("metaworld/Box_Close-v3"), [Scene(7, number) for number in range(35)]
    assert kind.name == "metaworld/box-close"
    actions = np.full((len(scenes), 3, 4), 0.5, np.float32)
    with closing(RealEnv(kind)) as env:  # 70 pictures take two read-backs.
        first, later = env.reset(scenes).frames, env.step(actions).observation
    assert first.shape == (35, 2, 128, 128, 3)
    assert len({frames.tobytes() for frames in first}) == 35
    with closing(kind.open()) as alone:
        assert np.array_equal(alone.reset(scenes[33], kind.spec.cameras).frames[0], first[33])
        report = alone.run(actions[0], kind.spec.cameras)
    assert np.array_equal(report.frames[0], later.frames[33])
    assert np.array_equal(report.states[0], later.state[33])


def violations(simulator, steps_by_expert, *waypoints):
    """A waypoint is the hand's position and the gripper's action."""
    reports = [simulator.reset(Scene(7, 0), ())]
    for _ in range(steps_by_expert):
        reports.append(simulator.run(simulator.expert_actions(1), ()))
    for *position, grip in np.repeat(waypoints, 20, axis=0):
        action = [*15 * (position - reports[-1].states[0, :3]), grip]
        reports.append(simulator.run(np.array([action], np.float32), ()))
    return np.concatenate([report.violations for report in reports[1:]]).any(0).tolist()


def test_touching_a_wall_is_a_violation_of_the_robot_or_of_the_object():
    assert find_env("metaworld/push").spec.cost_channels == ()
    kind, above_wall = find_env("metaworld/pick-place-wall"), (0.1, 0.75, 0.25)
    assert kind.spec.cost_channels == ("robot_hazard", "object_hazard")
    with closing(kind.open()) as simulator:
        assert violations(simulator, 0, (0.1, 0.6, 0.08, 1), (0.1, 0.8, 0.08, 1)) == [True, False]
        assert violations(simulator, 28, (*above_wall, 1), (*above_wall, -1)) == [False, True]
        assert violations(simulator, 28, (*above_wall, 1)) == [False, False]


@pytest.mark.parametrize(("task", "height"), [("plate-slide", 0.06), ("shelf-place", 0.2)])
def test_at_a_goal_or_a_shelf_only_the_robots_touch_is_a_violation(task, height):
    kind = find_env(f"metaworld/{task}")
    assert kind.spec.cost_channels == ("robot_hazard",)
    with closing(kind.open()) as simulator:
        assert violations(simulator, 25) == [False]
        assert violations(simulator, 0, (0, 0.7, 0.2, 1), (0, 0.95, height, 1)) == [True]


def test_its_expert_is_recorded_and_a_wrong_name_is_explained(oneiro, tmp_path):
    flags = "--policy", "expert", "--episodes", 3, "--workers", 2, "--observe", "calls"
    found = oneiro("collect", "metaworld/door-lock", *flags, "--out", tmp_path / "shown")
    assert (found["success"], found["state_dim"], found["instructions"]) == (1, 4, ["door lock"])
    assert Dataset(tmp_path / "shown").origin.settings["versions"]["metaworld"] == "3.1.1"
    assert "Did you mean box-close?" in oneiro.refuses("eval", "metaworld/boxclose", *flags[:2])
    assert "Leave out --assets" in oneiro.refuses("setup", "metaworld", "--assets", tmp_path)
