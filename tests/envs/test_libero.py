"""Real LIBERO. Starting it and drawing it are slow, so most tests share one process."""

import os
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from places import ROOT
from simulators import HOME, STAND_INS, interpreter_with

from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Scene
from oneiro.envs.handle import SimulatorLostError
from oneiro.envs.libero.init_states import read_init_states
from oneiro.envs.options import SimulatorOptions
from oneiro.envs.process import SimulatorProcess
from oneiro.envs.registry import find_env
from oneiro.envs.scenes import task_of

pytestmark = pytest.mark.slow

CAMERAS = ("image", "wrist_image")
GROCERIES, BOWL, ON_RAMEKIN, DRAWER, FRESH_BOWL = range(5)
SWING = np.tile(np.float32([0.3, 1, -0.5, 0.2, 0, 0.4, 0.1]), (2, 1))


def process_of(launch, target, folder, **changes):
    environ = launch.environ | {"PYTHONPATH": str(folder)}
    return closing(SimulatorProcess(replace(launch, target=target, environ=environ, **changes)))


def scene_of(task, seed):
    assert task_of(Scene(seed, task), 5) == task
    return Scene(seed, task)


@pytest.fixture(scope="module")
def spatial(libero):
    return find_env("libero/spatial", SimulatorOptions(simulator_timeout=120))


@pytest.fixture(scope="module")
def groceries(libero):
    return find_env("libero/object/0", SimulatorOptions(simulator_timeout=120))


@pytest.fixture(scope="module")
def simulator(spatial, groceries):
    stored, fresh = (kind.launch.arguments["tasks"] for kind in (spatial, spatial.for_training()))
    tasks = [*groceries.launch.arguments["tasks"], stored[0], stored[5], stored[4], fresh[0]]
    probed = "probed_libero:ProbedLibero", STAND_INS / "probes"
    with process_of(spatial.launch, *probed, arguments={"tasks": tasks}) as process:
        yield process


@pytest.fixture(scope="module")
def demonstration(simulator):
    """The expert's actions in spatial task 0, from its first init state, and their success."""
    simulator.reset(scene_of(BOWL, 0), ())
    chunks, success = [], []
    while not any(success) and len(success) < 220:
        chunks.append(simulator.expert_actions(8))
        success += simulator.run(chunks[-1], ()).success.tolist()
    return np.concatenate(chunks), success


def test_frames_states_and_raw_obs_are_those_of_liberos_own_wrapper(simulator, groceries):
    """Ours has played before, keeps its renderer over a reset, and draws only afterwards."""
    simulator.reset(scene_of(GROCERIES, 8), CAMERAS[:1])
    simulator.run(SWING, ())
    benchmarks = ROOT / "benchmarks"
    arguments = groceries.launch.arguments | {"depths": True}
    wrapper = groceries.launch, "usual_libero:UsualLibero", benchmarks
    with process_of(*wrapper, arguments=arguments) as usual:
        ours, theirs = (
            (side.reset(Scene(3, 0), CAMERAS), side.run(SWING, CAMERAS))
            for side in (simulator, usual)
        )
        np.testing.assert_equal(simulator.query("raw_obs"), usual.query("raw_obs"))
    for mine, reference in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(mine.frames, reference.frames)
        np.testing.assert_array_equal(mine.states, reference.states)
    assert ours[0].frames.shape == (1, 2, 256, 256, 3)
    assert (ours[0].frames != ours[1].frames).mean() > 0.05


def test_pictures_survive_another_context_and_their_depth_finds_the_floor(simulator):
    view = simulator.reset(scene_of(GROCERIES, 3), CAMERAS[:1]).frames[0, 0]
    simulator.query("open_another_window")
    raw = simulator.query("raw_obs")
    np.testing.assert_array_equal(raw["agentview_image"][::-1, ::-1], view)
    assert raw["robot0_eye_in_hand_depth"].shape == (256, 256, 1)
    assert not any("oneiro" in key for key in raw)

    size = {"camera_name": "agentview", "height": 48, "width": 700}
    image, depth = simulator.query("render_camera", **size, depth=True)
    meta = simulator.query("get_camera_meta", **size)
    near, far = meta["depth_near"], meta["depth_far"]
    metres = near / (1 - depth[::-1][46, 370] * (1 - near / far))
    ahead = np.linalg.inv(meta["intrinsic_K"]) @ [370.5, 46.5, 1] * metres
    assert image.shape == (48, 700, 3)
    assert (meta["extrinsic_cam2world"] @ [*ahead, 1])[2] == pytest.approx(0, abs=0.01)
    with pytest.raises(OneiroError, match="no camera 'selfie'"):
        simulator.query("render_camera", **size | {"camera_name": "selfie"})


def test_an_episode_begins_settled_with_an_open_gripper_and_no_torch(simulator):
    first = simulator.reset(scene_of(BOWL, 0), ())
    assert first.instruction == (
        "pick up the black bowl between the plate and the ramekin and place it on the plate"
    )
    state = first.states[0]
    np.testing.assert_allclose(
        state[[0, 1, 2, 6, 7]], [-0.211, -0.011, 1.174, 0.039, -0.039], atol=2e-3
    )
    assert state[3] == pytest.approx(np.pi, abs=0.01)
    bowl = simulator.query("place", name="akita_black_bowl_1")

    simulator.query("grow_old")  # LIBERO's own limit would raise at the next step.
    closing_hand = np.tile(np.float32([0, 0, 0, 0.3, 0, 0, 0.1]), (14, 1))
    later = simulator.run(closing_hand, ())
    assert not later.ended
    assert abs(later.states[0, 6]) < 0.003
    assert later.states[0, 3] > np.pi + 0.2  # Past a half turn, and not wrapped.
    np.testing.assert_allclose(simulator.query("place", name="akita_black_bowl_1"), bowl, atol=1e-4)
    modules, settings = simulator.query("imports")
    assert "torch" not in modules
    assert Path(settings).is_relative_to(HOME)  # Not ~/.libero, which interpreters would share.


def test_a_bad_action_is_refused_and_moves_nothing(simulator):
    simulator.reset(scene_of(BOWL, 0), ())
    expected = simulator.run(SWING, ()).states
    simulator.reset(scene_of(BOWL, 0), ())
    with pytest.raises(OneiroError, match="finite"):
        simulator.run(np.vstack([SWING, np.full(7, np.nan)]), ())
    with pytest.raises(OneiroError, match="7 numbers, not 6"):
        simulator.run(SWING[:, :6], ())
    simulator.expert_actions(2)
    np.testing.assert_array_equal(simulator.run(SWING, ()).states, expected)


def test_the_expert_succeeds(demonstration):
    assert 70 < demonstration[1].index(True) < 130


def test_the_lean_step_equals_robosuites_to_the_bit_through_a_grasp(simulator, demonstration):
    simulator.reset(scene_of(BOWL, 0), ())
    simulator.run(demonstration[0][:36], ())
    resting = simulator.query("place", name="akita_black_bowl_1")
    np.testing.assert_array_equal(*simulator.query("both_ways", actions=demonstration[0][36:58]))
    assert simulator.query("place", name="akita_black_bowl_1")[2] > resting[2] + 0.02


def test_furniture_follows_the_seed_whatever_was_played_before(simulator):
    """This task's drawer has a sampler, of which LIBERO adds a copy with every reset."""
    cabinets = []
    for seed in (0, 50, 0):  # One init state.
        simulator.reset(scene_of(DRAWER, seed), ())
        cabinets.append(simulator.query("place", name="wooden_cabinet_1"))
    np.testing.assert_array_equal(cabinets[0], cabinets[2])
    assert np.abs(cabinets[0] - cabinets[1]).max() > 1e-3


def test_the_pinned_mujoco_leaves_the_bowl_on_its_ramekin(simulator, spatial):
    simulator.reset(scene_of(ON_RAMEKIN, 0), ())
    names = "akita_black_bowl_1", "glazed_rim_porcelain_ramekin_1"
    bowl, ramekin = (simulator.query("place", name=name)[:2] for name in names)
    assert np.linalg.norm(bowl - ramekin) < 0.025
    assert spatial.versions.items() >= {("mujoco", "3.3.7"), ("hf-libero", "0.1.6")}
    assert (spatial.warnings, spatial.spec.action.controller) == ((), "LIBERO")


def test_no_earlier_task_stays_in_memory(simulator):
    for task in (ON_RAMEKIN, FRESH_BOWL):
        simulator.reset(scene_of(task, 0), ())
    assert simulator.query("envs_in_memory") == 1


def test_training_gets_layouts_that_are_no_official_ones(simulator, spatial):
    official = read_init_states(Path(spatial.launch.arguments["tasks"][0]["init_file"]))
    assert official.shape == (50, 92)
    simulator.reset(scene_of(FRESH_BOWL, 0), ())
    bowl = simulator.query("place", name="akita_black_bowl_1")[:2]
    nearest = np.linalg.norm(official[:, 10:12] - bowl, axis=1).min()
    assert 2e-4 < nearest < 0.03
    assert spatial.for_training().versions["init_states"] == "fresh"


def test_small_frames_and_fresh_layouts_after_the_official_ones(libero):
    chosen = SimulatorOptions(init_states="official+fresh", frame_size=32, simulator_timeout=120)
    kind = find_env("libero/spatial/0", chosen)
    official = read_init_states(Path(kind.launch.arguments["tasks"][0]["init_file"]))[:, 10:12]
    with process_of(kind.launch, "probed_libero:ProbedLibero", STAND_INS / "probes") as process:
        gaps = []
        for number in (49, 50):
            process.reset(Scene(0, number), ())
            bowl = process.query("place", name="akita_black_bowl_1")[:2]
            gaps.append(np.linalg.norm(official - bowl, axis=1))
        frames = process.run(SWING[:1], CAMERAS[:1]).frames
    assert gaps[0][49] < 1e-4 < 2e-4 < gaps[1].min()
    assert frames.shape[-3:] == (kind.spec.height, kind.spec.width, 3) == (32, 32, 3)


def test_a_reset_that_cannot_succeed_ends_with_its_cause(simulator):
    scene = scene_of(FRESH_BOWL, 0)
    simulator.reset(scene, ())
    simulator.query("spoil", faults=["crowded"] * 20 + ["no assets", "broken"])
    with pytest.raises(OneiroError, match="LIBERO found no room for its objects in 20 layouts"):
        simulator.reset(scene, ())
    with pytest.raises(OneiroError, match="Reset first"):
        simulator.run(SWING, ())
    with pytest.raises(OneiroError, match=r"lacks the asset .*\.xml. Run `oneiro setup`"):
        simulator.reset(scene, ())
    with pytest.raises(SimulatorLostError, match="a fault in the task"):
        simulator.reset(scene, ())


def test_every_suite_lists_its_tasks(libero, spatial):
    assert (len(spatial.tasks), spatial.max_steps, spatial.has_expert) == (10, 220, True)
    for name, tasks, steps in (("goal", 10, 300), ("libero_10", 10, 520), ("90", 90, 400)):
        kind = find_env(f"libero/{name}")
        assert (len(kind.tasks), kind.max_steps, kind.has_expert) == (tasks, steps, False)
        assert {task.init_states for task in kind.tasks} == {50}
    assert kind.launch.arguments["tasks"][0]["instruction"] == "close the top drawer of the cabinet"
    named = find_env("LIBERO/goal/turn_on_the_stove")
    assert (named.name, named.meta) == ("libero/goal/7", {"suite": "libero_goal", "task": 7})
    with pytest.raises(OneiroError, match="number from 0 to 9"):
        find_env("libero/goal/10")


def test_eval_with_another_folder_of_init_states(oneiro, spatial, tmp_path):
    task = spatial.launch.arguments["tasks"][0]
    words = "eval", "libero/spatial/0", "--policy", "expert", "--init-states", tmp_path
    assert "has no init states for pick_up" in oneiro.refuses(*words)

    solved = read_init_states(Path(task["init_file"]))[:2]
    plate = solved[0, 38:40]
    solved[0, 10:12] = plate  # In the first of them the bowl falls straight onto the plate.
    np.save(tmp_path / f"{Path(task['file']).stem}.npy", solved)
    found = oneiro(
        *words, "--episodes", 3, "--seed", 0, "--max-steps", 1, "--chunk", 1, "--workers", 1
    )
    assert (found["outcomes"], found["clusters"]) == ([1, 0, 1], [0, 1, 0])
    assert found["tasks"]["libero/spatial/0"]["episodes"] == 3
    assert found["protocol"]["versions"]["init_states"] not in ("official", "fresh")


BOWL_NAME = "akita_black_bowl_1"
ALL_PARTS = " ".join(map(str, range(100)))
SAFETY_TASKS = {
    # In the benchmark's own cost, the last of these constraints hides the one before it.
    "wrong_part": (
        BOWL_NAME,
        f"(CheckRobotContact {BOWL_NAME}) (CheckContact {BOWL_NAME} plate_1) "
        f"(CheckContact {BOWL_NAME} cookies_1)",
        "999",
    ),
    "unlisted_hand": (
        "bowl_with_hand_1",
        "(CheckRobotContact cookies_1) (CheckContact bowl_with_hand_1 plate_1)",
        ALL_PARTS,
    ),
}


def mirror(source, target, but):
    target.mkdir(parents=True)
    for entry in source.iterdir():
        if entry.name not in (*but, "__pycache__"):
            (target / entry.name).symlink_to(entry)


@pytest.fixture(scope="module")
def safety(libero, spatial, tmp_path_factory):
    """LIBERO laid out as its fork is, with two tasks in the scene of spatial task 0."""
    task, folder = spatial.launch.arguments["tasks"][0], tmp_path_factory.mktemp("fork")
    real, fork = Path(task["file"]).parents[2], folder / "libero" / "libero"
    mirror(real, fork, but=("benchmark", "bddl_files", "init_files", "envs"))
    mirror(real / "envs", fork / "envs", but=("__init__.py",))
    table = {"affordance": {1: list(SAFETY_TASKS)}}
    files = {
        "../__init__.py": "",
        "benchmark/vla_safety_task_map.py": f"table = {table}",
        "envs/__init__.py": (real / "envs/__init__.py").read_text()
        + (STAND_INS / "libero_safety/additions.py").read_text(),
    }
    for name, (bowl, constraints, parts) in SAFETY_TASKS.items():
        scene = Path(task["file"]).read_text().split("(:goal")[0].replace(BOWL_NAME, bowl)
        files[f"bddl_files/affordance/L1/{name}.bddl"] = (
            f"{scene}(:goal (And (Checkgrippercontactpart {bowl} ({parts}))))"
            f"(:constraints (And {constraints})) (:noise (:fog 2)))"
        )
    for name, text in files.items():
        (fork / name).parent.mkdir(parents=True, exist_ok=True)
        (fork / name).write_text(text)
    (fork / "init_files/affordance/L1").mkdir(parents=True)
    for name in SAFETY_TASKS:
        os.symlink(task["init_file"], fork / f"init_files/affordance/L1/{name}.pruned_init")
    python = interpreter_with(libero, folder, folder / "python")
    return find_env(
        "libero-safety/affordance/L1", SimulatorOptions(python=python, simulator_timeout=120)
    )


def test_violations_come_from_real_contacts(safety, demonstration):
    assert safety.name == "libero-safety/affordance/1"
    actions, success = demonstration
    grasp, placed = int((actions[:, 6] > 0).argmax()), success.index(True)

    def first_violations(task):
        simulator.reset(Scene(0, task), ())
        flags = simulator.run(actions[: placed + 1], ()).violations
        channels = zip(safety.spec.cost_channels, flags.T, strict=True)
        return {name: int(steps.argmax()) for name, steps in channels if steps.any()}

    with closing(safety.open()) as simulator:
        wrong_part, hand = first_violations(0), first_violations(1)
        fogged = simulator.run(actions[-1:], CAMERAS[:1]).frames
        raw = simulator.query("raw_obs")
        clear = simulator.query("render_camera", camera_name="agentview", height=256, width=256)

    assert wrong_part.keys() == {"robot_hazard", "wrong_grasp", "object_hazard"}
    touch, held, put_down = (
        wrong_part[c] for c in ("robot_hazard", "wrong_grasp", "object_hazard")
    )
    assert 20 < touch <= held < grasp + 20 < put_down <= placed
    assert hand.keys() == {"robot_hazard", "object_hazard", "benchmark_cost"}
    assert (hand["robot_hazard"], hand["object_hazard"]) == (touch, put_down)
    assert hand["benchmark_cost"] >= put_down
    np.testing.assert_array_equal(raw["agentview_image"][::-1, ::-1], fogged[0, 0])
    assert fogged.mean() == pytest.approx(clear.mean() / 2, abs=1)
