"""LIBERO and LIBERO-Safety take the same numbers as actions, and move by other amounts."""

import json
import sys
from dataclasses import replace

import pytest
from scenes import DOT_ENV, SPEC, TINY_WORLD, dot_episode, write_dataset
from simulators import interpreter_with

from oneiro.algorithms.fitting.distillation_data import _kept
from oneiro.core.libero import with_controller
from oneiro.data.layout import Origin
from oneiro.envs import registry
from oneiro.envs.options import SimulatorOptions
from oneiro.world_model.video.loading import read_world_config

STOCK = {"output_max": [0.05, 0.05, 0.05, 0.5, 0.5, 0.5], "kp": 150}
FORK = {"output_max": [2, 2, 2, 2, 2, 2], "kp": 750}
FEW = "--episodes", 2, "--workers", 1


def installed(folder, env, settings):
    """`env` in an interpreter that has only the files from which tasks are listed."""
    files = {
        "libero/__init__.py": "",
        "libero/libero/benchmark/libero_suite_task_map.py": "table = {'libero_goal': ['lift']}",
        "libero/libero/benchmark/vla_safety_task_map.py": "table = {'affordance': {0: ['lift']}}",
        "libero/libero/bddl_files/libero_goal/lift.bddl": "",
        "libero/libero/bddl_files/affordance/L0/lift.bddl": "",
        "robosuite/__init__.py": "",
        "robosuite/controllers/config/osc_pose.json": json.dumps(settings),
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    python = interpreter_with(sys.executable, folder, folder / "python")
    return registry.find_env(env, SimulatorOptions(python=python, init_states="fresh"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "settings", "controller", "is_usual"),
    [
        ("libero/goal", STOCK, "LIBERO", True),
        ("libero-safety/affordance/0", FORK, "LIBERO-Safety", True),
        ("libero-safety/affordance/0", STOCK, "LIBERO", False),
        ("libero/goal", FORK | {"kp": 9}, f"a robosuite with output_max {[2] * 6} and kp 9", False),
    ],
)
def test_the_spec_names_the_controller_that_is_installed(
    tmp_path, env, settings, controller, is_usual
):
    kind = installed(tmp_path, env, settings)
    assert kind.spec.action.controller == controller
    assert kind.versions.get("controller") == (None if is_usual else controller)
    assert any("controller" in warning for warning in kind.warnings) != is_usual


@pytest.fixture
def controlled(monkeypatch):
    """`dots/NAME` is the dot scene under that controller, and `dots` names none."""

    def find(parts, options):
        return replace(DOT_ENV, spec=with_controller(SPEC, "".join(parts)))

    monkeypatch.setitem(registry.FAMILIES, "dots", find)


def recorded(folder, controller):
    episodes = [dot_episode(n, 24, success_at=15 if n % 2 else None) for n in range(12)]
    return write_dataset(folder / controller, episodes, spec=with_controller(SPEC, controller))


@pytest.mark.slow
def test_a_policy_runs_only_under_the_controller_of_its_episodes(oneiro, controlled, tmp_path):
    fitting = "fit", "policy", "--out", tmp_path / "policy", "--steps", 1, "--workers", 1
    near, far = recorded(tmp_path, "near"), recorded(tmp_path, "far")
    assert "controller of near, not that of far" in oneiro.refuses(*fitting, near, far)
    oneiro(*fitting, near)
    playing = "--policy", tmp_path / "policy", *FEW
    for env in ("dots/near", "dots"):
        assert oneiro("eval", env, *playing)["episodes"] == 2
    assert "controller of near, not that of far" in oneiro.refuses("eval", "dots/far", *playing)


@pytest.mark.slow
def test_a_world_learns_another_controllers_actions_anew(oneiro, tmp_path):
    near, far = recorded(tmp_path, "near"), recorded(tmp_path, "far")
    first, second = tmp_path / "first", tmp_path / "second"
    oneiro("fit", "world", near, "--out", first, *TINY_WORLD)
    assert "controller of near" in oneiro.refuses("audit", first, far)
    steps = "--dynamics-fit.steps", 1, "--head-fit.steps", 1, "--videos", 0, "--workers", 1
    oneiro("fit", "world", far, "--init", first, "--out", second, *steps)
    assert read_world_config(second).spec.action.controller == "far"


def test_each_released_world_has_its_benchmarks_controller(bundle, downloads):
    controllers = [read_world_config(world).spec.action.controller for world in (bundle, downloads)]
    assert controllers == ["LIBERO", "LIBERO-Safety"]


def test_a_collection_that_names_no_controller_resumes(oneiro, controlled, tmp_path):
    collecting = "--policy", "expert", "--out", tmp_path / "old", "--workers", 1
    oneiro("collect", "dots", *collecting, "--episodes", 1)
    assert oneiro("collect", "dots/near", *collecting, "--episodes", 2, "--resume")["episodes"] == 2


def test_a_distillation_keeps_the_rollouts_that_name_no_controller(tmp_path):
    root = write_dataset(tmp_path / "rollouts", [dot_episode(0, 24)])
    assert _kept(root, Origin("dots", with_controller(SPEC, "near"), 24, {})) == (1, 24)
