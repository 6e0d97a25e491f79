"""Real LIBERO and real robosuite behind `serve env`. Their frames are slow, so few are drawn."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from servers import Rpent, serving

from oneiro.core.interfaces import Scene
from oneiro.envs.options import SimulatorOptions
from oneiro.envs.registry import find_env
from oneiro.serving.env.server import env_server
from oneiro.serving.settings import EnvServerSettings

pytestmark = pytest.mark.slow


def test_liberos_expert_succeeds_through_the_server_exactly_as_in_a_direct_run(libero):
    kind, scene = find_env("libero/object/0"), Scene(53, 0)
    cameras = kind.spec.cameras
    with (
        serving(env_server(kind, EnvServerSettings(seed=53))) as url,
        closing(find_env(url).open()) as served,
        closing(kind.open()) as direct,
        ThreadPoolExecutor(1) as aside,
    ):

        def directly(method, *arguments):
            return aside.submit(getattr(direct, method), *arguments).result

        def check(seen, report):
            assert np.array_equal([seen["main_images"], seen["wrist_images"]], report.frames[0])
            assert np.array_equal(seen["states"], report.states[0])
            assert seen["task_descriptions"] == report.instruction

        # Our client has opened no session, so it takes turns with RPent's on one simulator.
        rpent, wanted = Rpent(url), directly("reset", scene, cameras)
        meta = {"suite": "libero_object", "task": 0, "seed": 53, "max_episode_steps": 10000}
        assert rpent("env.get_env_meta") == meta
        check(first := rpent("env.reset")[0], wanted())
        assert "must have [7]" in rpent.refused("env.step", np.zeros(8))

        wanted = directly("run", actions := served.expert_actions(64), cameras)
        check(seen := rpent("env.chunk_step", actions)[0], wanted())
        assert not np.array_equal(seen["main_images"], first["main_images"])
        assert np.array_equal(rpent("env.cached_image"), seen["main_images"])

        for _ in range(5):
            wanted = directly("run", actions := served.expert_actions(44), cameras)
            last = served.run(actions, cameras)
            np.testing.assert_equal(last._asdict(), wanted()._asdict())
            if last.success.any():
                break
        assert last.success.any()
        assert "success" in rpent.refused("env.step", actions[0])

        raw = rpent("env.raw_obs")
        assert raw["agentview_depth"].shape == (256, 256, 1)
        assert np.allclose(raw["robot0_eef_pos"], last.states[-1, :3], atol=1e-6)
        view = {"camera_name": "agentview", "height": 32, "width": 48}
        image, depth = rpent("env.render_camera", **view, depth=True)
        assert (image.shape, depth.shape) == ((32, 48, 3), (32, 48))
        assert rpent("env.get_camera_meta", **view)["intrinsic_K"][:2, 2].tolist() == [24, 16]


def test_robocasas_whole_table_on_robosuites_mobile_panda(robocasa_stand_in):
    kind = find_env(
        "robocasa/OpenDrawer", SimulatorOptions(python=robocasa_stand_in, simulator_timeout=300)
    )
    meta = {"split": "target", "seed": 4, "camera_h": 256, "camera_w": 256}
    with serving(env_server(kind, EnvServerSettings(seed=4))) as url:
        ask = Rpent(url)
        assert ask("env.get_env_meta") == meta | {"task_name": "OpenDrawer"}
        seen = ask("env.reset")
        assert not any(key.endswith("_image") for key in seen)
        assert ask("env.get_action_dim") == 12
        assert ask("env.get_task_language") == ask("env.get_ep_meta")["lang"] != ""
        assert "def _check_success" in ask("env.get_success_criteria_text")
        assert ask("env.get_task_progress")["lifted"] is False
        assert ask("env.grasp_contact") == [False, None]
        assert (ask("env.check_success"), ask("env.get_terminated")) == (False, False)
        assert "Choose from" in ask.refused("env.chunk_step", np.zeros((2, 12)))
        assert "no camera" in ask.refused("env.render_raw", cam="mobilebase0_navview", h=8, w=8)
        assert "NaN" in ask.refused("env.step", np.full(12, np.nan))

        # The upright depth picture, taken back to the world, shows the cube where it is.
        view = {"camera_name": "robot0_eye_in_hand", "height": 128, "width": 128}
        image, metres = ask("env.render_raw", cam=view["camera_name"], h=128, w=128, depth=True)
        assert image.shape == (128, 128, 3)
        np.testing.assert_equal(ask("env.render_camera", **view, depth=True), [image, metres])
        np.testing.assert_equal(ask("env.render_camera", **view, depth=False), image)
        assert ask("env.get_camera_meta", **view)["intrinsic"][0, 2] == 64
        depth, (rows, columns) = metres[::-1], np.indices((128, 128))
        pixels = np.stack([columns * depth, rows * depth, depth, np.ones_like(depth)], axis=-1)
        world = (pixels @ ask("env.get_camera_transform", **view).T)[..., :3]
        red = image[::-1, :, 0] > 2 * image[::-1, :, 1].astype(int) + 20
        assert np.linalg.norm(np.median(world[red], axis=0) - seen["cube_pos"]) < 0.04

        parts = {"right": np.zeros(6), "right_gripper": -1.0, "base": [0, 0, 0], "torso": [0.0]}
        parts = {f"robot0_{name}": part for name, part in parts.items()} | {"robot0_base_mode": -1}
        still = ask("env.reassemble_env_action", parts)
        assert still.tolist() == [0] * 6 + [-1] + [0] * 4 + [-1]

        def reach(goal, grip, steps):
            nonlocal seen
            for _ in range(steps):
                move = np.clip(12 * (goal - seen["robot0_eef_pos"]), -1, 1)
                seen, _, done, _ = ask("env.step", np.array([*move, 0, 0, 0, grip, *still[7:]]))
                assert done is False

        cube, up = seen["cube_pos"], np.array([0, 0, 0.1])
        reach(cube + up, -1, 30)
        reach(cube, -1, 20)
        reach(cube, 1, 8)
        assert ask("env.grasp_contact") == [True, "cube"]
        reach(cube + up, 1, 12)
        assert (ask("env.check_success"), ask("env.get_terminated")) == (True, True)
        reach(cube + up, -1, 15)
        assert (ask("env.check_success"), ask("env.get_terminated")) == (False, True)
        assert ask("env.close") is None
        assert "Reset first" in ask.refused("env.check_success")
