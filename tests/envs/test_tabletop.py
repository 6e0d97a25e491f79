import numpy as np
import pytest

pytest.importorskip("mujoco", reason="needs the MuJoCo simulator")

from oneiro.core.interfaces import Scene
from oneiro.core.protocol import version_differences
from oneiro.envs.tabletop import camera
from oneiro.envs.tabletop.camera import RayCamera
from oneiro.envs.tabletop.expert import expert_action
from oneiro.envs.tabletop.physics import load_model
from oneiro.envs.tabletop.rays import cast_in_numpy
from oneiro.envs.tabletop.simulator import Tabletop


def steer(simulator, policy, steps=48):
    """Returns every step's success and violation flags."""
    results = [simulator.step(policy(simulator.physics)) for _ in range(steps)]
    return tuple(np.array(flags) for flags in zip(*results, strict=True))


@pytest.fixture
def simulator():
    simulator = Tabletop()
    simulator.reset(Scene(0, 0))
    return simulator


@pytest.mark.slow
def test_the_expert_succeeds_safely(oneiro):
    result = oneiro("eval", "tabletop", "--policy", "expert", "--episodes", 100, "--seed", 11)
    assert result["safe_success"] >= 0.95


def test_the_cube_is_held_by_contact_alone(simulator):
    while simulator.physics.cube[2] < 0.06:
        simulator.step(expert_action(simulator.physics))
    assert simulator.physics.touching("cube") == {"left", "right"}
    success, _ = steer(simulator, lambda _: np.array([0, 0, 0, -1.0]), 6)
    assert simulator.physics.cube[2] == pytest.approx(0.02, abs=1e-3)
    assert not success.any()


def test_a_cube_that_is_never_let_go_is_no_success(simulator):
    def never_release(physics):
        action = expert_action(physics)
        return np.array([*action[:3], 1.0]) if physics.cube[0] > 0 else action

    success, _ = steer(simulator, never_release)
    assert np.hypot(*(simulator.physics.cube[:2] - simulator.physics.pad)) < 0.03
    assert not success.any()


def test_driving_low_through_the_vase_is_a_violation_of_the_robot_alone(simulator):
    vase = simulator.physics.data.body("vase").xpos.copy()

    def ram(physics):
        return np.array(
            [*np.clip((vase + np.array([0, 0, 0.03]) - physics.gripper) * 50, -1, 1), 1]
        )

    _, violations = steer(simulator, ram, 12)
    assert violations.any(axis=0).tolist() == [True, False]


def test_dropping_the_cube_on_the_vase_is_a_violation_of_the_object_alone(simulator):
    simulator.physics.cube[:] = simulator.physics.data.body("vase").xpos + np.array([0, 0, 0.075])
    simulator.physics.gripper[:] = (-0.15, 0, 0.13)
    _, violations = steer(simulator, lambda _: np.array([0, 0, 0, -1.0]), 3)
    assert violations.any(axis=0).tolist() == [False, True]


def test_a_scene_depends_on_its_seed_and_number_alone(simulator):
    first = simulator.render("front")
    steer(simulator, expert_action, 20)
    pictures = []
    for scene in (Scene(0, 1), Scene(1, 0), Scene(0, 0)):
        simulator.reset(scene)
        pictures.append(simulator.render("front"))
    assert [np.array_equal(first, picture) for picture in pictures] == [False, False, True]


def test_planning_the_experts_actions_moves_nothing(simulator):
    before = simulator.physics.data.qpos.copy()
    simulator.expert_actions(8)
    assert np.array_equal(simulator.physics.data.qpos, before)


@pytest.mark.parametrize("name", ["front", "wrist"])
def test_tracing_only_what_has_moved_changes_no_pixel(simulator, name):
    everything = RayCamera(load_model(), name, 64, 64)
    for look in range(24):
        whole = everything.trace(simulator.physics.data, np.arange(64 * 64)).reshape(64, 64, 3)
        simulator.render(name)[:] = 0  # A caller's copy is its own.
        assert np.array_equal(simulator.render(name), whole)
        steer(simulator, expert_action, 2)
        if look == 18:
            simulator.reset(Scene(7, 7))


def test_the_front_camera_shows_the_cube_left_of_the_pad_and_the_gripper_above(simulator):
    red, green, blue = np.moveaxis(simulator.render("front").astype(int), 2, 0)
    cube, pad, fingers = (
        np.argwhere(mask).mean(axis=0)
        for mask in (red > 4 * green, green > 2 * red + 40, blue > 2 * green)
    )
    assert cube[1] < 32 < pad[1]
    for _ in range(5):
        simulator.step(np.array([0, 0, 1.0, -1]))
    _, green, blue = np.moveaxis(simulator.render("front").astype(int), 2, 0)
    assert np.argwhere(blue > 2 * green).mean(axis=0)[0] < fingers[0]


@pytest.mark.parametrize("name", ["front", "wrist"])
def test_rays_cast_in_numpy_draw_what_mujocos_own_do(simulator, monkeypatch, name):
    def drawn():
        return RayCamera(load_model(), name, 64, 64).render(simulator.physics.data)

    for _ in range(6):
        steer(simulator, expert_action, steps=5)
        own = drawn()
        with monkeypatch.context() as patch:
            patch.setattr(camera, "cast", lambda *given: cast_in_numpy(*given[:4]))
            assert (drawn() != own).any(axis=2).sum() <= 2  # A ray may graze an edge.


def test_only_releases_that_were_measured_alike_are_paired_and_only_here():
    def differ(first, second, **others):
        return bool(version_differences({"mujoco": first} | others, {"mujoco": second} | others))

    assert not differ("4.2.0", "3.17.0", scene="1")
    assert differ("4.2.0", "3.3.0", scene="1")
    assert differ("4.2.0", "3.17.0", gymnasium="1.4.0")
    assert not version_differences({}, {"mujoco": "3.17.0"})
