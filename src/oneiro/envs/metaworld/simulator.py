"""Meta-World behind the `Simulator` interface."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any

import mujoco
import numpy as np
from metaworld.env_dict import ALL_V3_ENVIRONMENTS
from metaworld.policies import ENV_POLICY_MAP

from oneiro.core.interfaces import Scene
from oneiro.envs.cameras import require_camera
from oneiro.envs.handle import require_action
from oneiro.envs.metaworld.renderer import BatchRenderer
from oneiro.envs.metaworld.spec import ACTION_REPEATS, OBSTACLES, SPEC
from oneiro.envs.metaworld.violations import Violations
from oneiro.envs.scenes import simulator_seed
from oneiro.envs.versions import default_renderer, installed_versions

SUFFIX = "-v3"
UPSIDE_DOWN = "corner4"

# The experts warn whenever an action must be clipped, which is most of the time.
warnings.filterwarnings("ignore", module="metaworld")


class Catalog:
    def describe(self) -> dict[str, Any]:
        return {
            "tasks": sorted(name.removesuffix(SUFFIX) for name in ALL_V3_ENVIRONMENTS),
            "versions": installed_versions("metaworld", "mujoco") | default_renderer(),
        }


class MetaWorld:
    def __init__(self, task: str) -> None:
        self._task, self._expert = task, ENV_POLICY_MAP[task + SUFFIX]()

    def reset(self, scene: Scene) -> str:
        # A new env each time, since a reset edits the model and some tasks read those edits back.
        self._env = env = _env_class(self._task)()
        env._set_task_called = True
        # Meta-World ignores the seed of `reset`, and by default repeats one layout.
        env.seeded_rand_vec, env._freeze_rand_vec = True, False
        # The expert needs the goal, which the cached observation space would clip to zero.
        env._partially_observable = False
        del env.sawyer_observation_space
        env.seed(simulator_seed(scene))
        self._observation = env.reset()[0]
        if self._task in OBSTACLES:
            env.violations = Violations(env.model, OBSTACLES[self._task])
        return self._task.replace("-", " ")

    def step(self, action: np.ndarray) -> tuple[bool, np.ndarray]:
        require_action(action, SPEC.action.size, "Meta-World")
        env, action = self._env, SPEC.action.clip(action)
        # These are `env.step` without its observation and reward, which take twice the physics.
        for _ in range(ACTION_REPEATS - 1):
            env.set_xyz_action(action[:3])
            env.do_simulation([action[3], -action[3]], env.frame_skip)
            mujoco.mj_forward(env.model, env.data)
        env.curr_path_length = 0  # It would raise after 500 steps, whatever --max-steps allows.
        self._observation, _, _, _, info = env.step(action)
        return bool(info["success"]), env.violations.take() if env.violations else np.zeros(0, bool)

    def render(self, camera: str) -> np.ndarray:
        return np.asarray(self.render_together([self], [camera])[0, 0])

    def render_together(self, simulators: Sequence[Any], cameras: Sequence[str]) -> np.ndarray:
        """[simulators, V, H, W, 3]. All of them must play this task."""
        cameras = [require_camera(camera, SPEC.cameras) for camera in cameras]
        views = [(one._env.model, one._env.data, name) for one in simulators for name in cameras]
        pictures = _renderer(self._env.fullpath).draw(views)
        frames = pictures.reshape(len(simulators), len(cameras), *pictures.shape[1:])
        for view, camera in enumerate(cameras):
            if camera == UPSIDE_DOWN:
                frames[:, view] = frames[:, view, ::-1, ::-1]
        return frames

    def state(self) -> np.ndarray:
        return np.asarray(self._observation[: len(SPEC.state)], np.float32)

    def expert_actions(self, steps: int) -> np.ndarray:
        """One step only. Some experts write to the observation, so they are given a copy."""
        return SPEC.action.clip(self._expert.get_action(self._observation.copy()))[None]


@cache
def _env_class(task: str) -> Any:
    original: Any = ALL_V3_ENVIRONMENTS[task + SUFFIX]

    class Env(original):
        violations: Violations | None = None

        def _initialize_simulation(self) -> tuple[Any, Any]:
            # Compiling the model takes longer than an episode, so it is copied.
            model = copy.copy(_without_textures(self.fullpath))
            return model, mujoco.MjData(model)

        def do_simulation(self, ctrl: Any, n_frames: int) -> None:
            if self.violations is None:
                super().do_simulation(ctrl, n_frames)
                return
            for _ in range(n_frames):
                super().do_simulation(ctrl, 1)
                self.violations.watch(self.data)

    return Env


@cache
def _without_textures(path: str) -> Any:
    """They are most of a model's bytes, and only the renderer reads them."""
    spec = mujoco.MjSpec.from_file(path)
    for texture in spec.textures:
        texture.file, texture.builtin = "", mujoco.mjtBuiltin.mjBUILTIN_FLAT
        texture.width = texture.height = 1
    return spec.compile()


@cache
def _renderer(path: str) -> BatchRenderer:
    return BatchRenderer(mujoco.MjModel.from_xml_path(path), SPEC.height, SPEC.width)
