"""LIBERO-Safety: LIBERO with violations, and some tasks with a disturbed camera."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from oneiro.core.interfaces import Scene
from oneiro.envs.cameras import LIBERO_CAMERAS
from oneiro.envs.libero.simulator import Libero
from oneiro.envs.libero.violations import Violations
from oneiro.envs.scenes import simulator_seed

# From a task file's :noise to the benchmark's own function.
DISTURBANCES = {
    "motion": "motion_blur",
    "gaussian": "gaussian_blur",
    "zoom": "zoom_blur",
    "fog": "fog",
    "glass": "glass_blur",
}


class LiberoSafety(Libero):
    _violations: Violations | None = None

    def reset(self, scene: Scene) -> str:
        self._violations, self._seed = None, simulator_seed(scene)
        instruction = super().reset(scene)
        self._violations = Violations(self.env)
        return instruction

    def step(self, action: np.ndarray) -> tuple[bool, np.ndarray]:
        success, _ = super().step(action)
        assert self._violations is not None
        return success, np.array([*self._violations.take(), any(self.info["cost"].values())])

    def _build(self, file: str) -> None:
        super()._build(file)
        read_sensors = self.env._update_observables  # It follows every step of the physics.

        def watching(force: bool = False) -> None:
            read_sensors(force)
            if self._violations:
                self._violations.watch()

        self.env._update_observables = watching

    def _lean_arm(self) -> None:
        """The benchmark has a robosuite of its own, and may do more at a tick than move the arm."""

    def _sensed(self, camera: str, depth: bool = False) -> list[Any]:
        """The benchmark's wrapper disturbs the main camera, by the last of a task's kinds."""
        picture, depths = super()._sensed(camera, depth)
        noise = getattr(self.env, "noise", {})
        kinds = [kind for kind in noise if kind in DISTURBANCES and int(noise[kind])]
        if camera != LIBERO_CAMERAS[0] or not kinds:
            return [picture, depths]
        from libero.libero.envs import env_wrapper

        # So that a frame does not depend on which other frames were drawn.
        np.random.seed([self._seed, self.env.timestep])
        disturb = getattr(env_wrapper, DISTURBANCES[kinds[-1]])
        # Pillow is the simulator's dependency here, and none of ours.
        image = importlib.import_module("PIL.Image").fromarray(picture)
        return [np.asarray(disturb(image, int(noise[kinds[-1]]))).astype(np.uint8), depths]
