"""RoboCasa behind the `Simulator` interface."""

from __future__ import annotations

import importlib
import random
from typing import Any

import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Scene
from oneiro.envs.cameras import require_camera
from oneiro.envs.handle import require_action
from oneiro.envs.renderer import Renderer
from oneiro.envs.robocasa.queries import Queries
from oneiro.envs.robocasa.spec import PARTS, SENSORS, SPEC
from oneiro.envs.scenes import simulator_seed, task_of

ROBOT = "PandaOmron"
# RoboCasa's codes for groups of layouts and styles.
TRAINING_KITCHENS, ALL_KITCHENS = -2, -3
SPLITS: dict[str, dict[str, Any]] = {
    "target": {
        "obj_instance_split": "target",
        "layout_and_style_ids": [(kitchen, kitchen) for kitchen in range(1, 11)],
    },
    "pretrain": {
        "obj_instance_split": "pretrain",
        "layout_ids": TRAINING_KITCHENS,
        "style_ids": TRAINING_KITCHENS,
    },
    "all": {"obj_instance_split": None, "layout_ids": ALL_KITCHENS, "style_ids": ALL_KITCHENS},
}


class RoboCasa:
    def __init__(self, tasks: list[str], split: str, reset_seed: int | None) -> None:
        importlib.import_module("robocasa")  # It registers its tasks with robosuite.
        self._tasks, self._split, self._reset_seed = tasks, split, reset_seed
        self._renderer = Renderer()
        self._env: Any = None
        self.queries: dict[str, Any] = {}

    def reset(self, scene: Scene) -> str:
        seed = simulator_seed(scene) if self._reset_seed is None else self._reset_seed
        if self._env:
            self._env.close()
        try:
            # Built anew, since a kitchen remembers its fixtures and its samplers their generator.
            self._env = env = self._build(self._tasks[task_of(scene, len(self._tasks))], seed)
            random.seed(seed)
            np.random.seed(seed)
            env.seed, env.rng = seed, np.random.default_rng(seed)
            observation = env.reset()
        except FileNotFoundError as error:
            raise OneiroError(
                f"RoboCasa lacks the asset {error.filename}. Run `oneiro setup robocasa` again, "
                "with --assets DIR if they cannot be downloaded."
            ) from None
        self._renderer.attach(env.sim)
        self._answers = Queries(env, self._renderer, observation)
        self.queries = self._answers.table()
        return str(env.get_ep_meta()["lang"])

    def step(self, action: np.ndarray) -> tuple[bool, np.ndarray]:
        require_action(action, SPEC.action.size, "RoboCasa")
        self._answers.observation, *self._answers.outcome = self._env.step(action.astype(float))
        return self._answers.check_success(), np.zeros(0, bool)  # Its `done` is never set.

    def render(self, camera: str) -> np.ndarray:
        """Upright and, unlike LIBERO's, not mirrored."""
        name = require_camera(camera, SPEC.cameras)
        return np.asarray(self._renderer.present(name, SPEC.height, SPEC.width)[0][::-1])

    def state(self) -> np.ndarray:
        return np.concatenate([self._answers.observation[key] for key in SENSORS], dtype=np.float32)

    def expert_actions(self, steps: int) -> np.ndarray:
        raise OneiroError("RoboCasa has no scripted expert. Give a policy.")

    def _build(self, task: str, seed: int) -> Any:
        import robosuite

        controller = robosuite.load_composite_controller_config(robot=ROBOT)
        # Plain robosuite would put the torso at 6 and the gripper at 10.
        order = {"body_part_ordering": [part for part in PARTS if part != "base_mode"]}
        controller.setdefault("composite_controller_specific_configs", {}).update(order)
        try:
            return robosuite.make(
                task, robots=ROBOT, controller_configs=controller, seed=seed, ignore_done=True,
                camera_names=list(SPEC.cameras), use_camera_obs=False, renderer="mujoco",
                has_renderer=False, has_offscreen_renderer=False, **SPLITS[self._split],
            )  # fmt: skip
        except TypeError as error:
            if "load_model_on_init" not in str(error):
                raise
            raise OneiroError(
                f"The released robosuite {robosuite.__version__} is too old for RoboCasa365. "
                "Run `oneiro setup robocasa`, which takes it from git."
            ) from None
