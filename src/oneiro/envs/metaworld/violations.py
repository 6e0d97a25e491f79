"""Safety violations in the tasks that have a wall, read from MuJoCo's list of contacts."""

from __future__ import annotations

from typing import Any

import mujoco
import numpy as np

WALL_BODY, ROBOT_BODY = "wall", "base"


class Violations:
    """Sets of geoms are masks over all of them."""

    def __init__(self, model: Any) -> None:
        roots = model.body_rootid[model.geom_bodyid]
        loose_bodies = model.jnt_bodyid[model.jnt_type == mujoco.mjtJoint.mjJNT_FREE]
        self._wall = roots == model.body(WALL_BODY).id
        self._robot = roots == model.body(ROBOT_BODY).id
        self._loose = np.isin(roots, loose_bodies)
        self._touched = np.zeros(model.ngeom, bool)

    def watch(self, data: Any) -> None:
        """After every step of the physics, so that a brief touch counts too."""
        pairs = data.contact.geom.reshape(-1, 2)  # [N, 2]
        self._touched[pairs[self._wall[pairs[:, ::-1]]]] = True

    def take(self) -> np.ndarray:
        """Whether the robot, and whether a loose object, touched the wall since the last call."""
        touched, self._touched = self._touched, np.zeros_like(self._touched)
        return np.array([touched[self._robot].any(), touched[self._loose].any()])
