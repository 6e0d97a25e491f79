"""LIBERO as evaluation scripts usually run it: its own wrapper, which renders at every step.

`libero_speed.py` and the tests hold Oneiro's adapter against this. It runs in LIBERO's interpreter.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from oneiro.core.interfaces import Scene
from oneiro.envs.libero.init_states import read_init_states
from oneiro.envs.libero.package import configure
from oneiro.envs.scenes import init_state_of, simulator_seed

IMAGES = {"image": "agentview_image", "wrist_image": "robot0_eye_in_hand_image"}


class UsualLibero:
    def __init__(self, tasks: list[dict[str, Any]], depths: bool = False) -> None:
        configure()
        from libero.libero.envs import OffScreenRenderEnv

        (self._task,) = tasks
        self._init_states = read_init_states(Path(self._task["init_file"]))
        self._env = OffScreenRenderEnv(
            bddl_file_name=self._task["file"],
            camera_heights=256,
            camera_widths=256,
            camera_depths=depths,
        )
        self.queries = {"raw_obs": lambda: dict(self._observation)}

    def reset(self, scene: Scene) -> str:
        self._env.seed(simulator_seed(scene))
        self._env.reset()
        self._env.set_init_state(self._init_states[init_state_of(scene, 1, len(self._init_states))])
        for _ in range(15):
            self.step(np.array([0, 0, 0, 0, 0, 0, -1]))
        return self._task["instruction"]

    def step(self, action: np.ndarray) -> tuple[bool, np.ndarray]:
        self._observation, _, done, _ = self._env.step(action.tolist())
        return done, np.zeros(0, bool)

    def render(self, camera: str) -> np.ndarray:
        return np.rot90(self._observation[IMAGES[camera]], 2)

    def state(self) -> np.ndarray:
        from robosuite.utils.transform_utils import quat2axisangle

        seen = self._observation
        turn = quat2axisangle(seen["robot0_eef_quat"].copy())
        return np.float32([*seen["robot0_eef_pos"], *turn, *seen["robot0_gripper_qpos"]])
