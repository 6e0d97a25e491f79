"""Safety violations in the tasks that have an obstacle, read from MuJoCo's list of contacts."""

from __future__ import annotations

from typing import Any

import mujoco
import numpy as np

from oneiro.envs.metaworld.spec import Obstacle

ROBOT_BODY = "base"


class Violations:
    """Sets of geoms are masks over all of them."""

    def __init__(self, model: Any, obstacle: Obstacle) -> None:
        roots = model.body_rootid[model.geom_bodyid]
        loose_bodies = model.jnt_bodyid[model.jnt_type == mujoco.mjtJoint.mjJNT_FREE]
        by_channel = {
            "robot_hazard": roots == model.body(ROBOT_BODY).id,
            "object_hazard": np.isin(roots, loose_bodies),
        }
        self._obstacle = roots == model.body(obstacle.body).id
        self._watched = [by_channel[channel] for channel in obstacle.channels]
        self._touched = np.zeros(model.ngeom, bool)

    def watch(self, data: Any) -> None:
        """After every step of the physics, so that a brief touch counts too."""
        pairs = data.contact.geom.reshape(-1, 2)  # [N, 2]
        self._touched[pairs[self._obstacle[pairs[:, ::-1]]]] = True

    def take(self) -> np.ndarray:
        """For each channel, whether its geoms touched the obstacle since the last call."""
        touched, self._touched = self._touched, np.zeros_like(self._touched)
        return np.array([touched[geoms].any() for geoms in self._watched])
