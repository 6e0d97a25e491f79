"""The scene's physical state: layouts, actions, contacts and the goal."""

from __future__ import annotations

import copy
from functools import cache
from pathlib import Path
from typing import Self

import mujoco
import numpy as np

from oneiro.core.interfaces import Scene
from oneiro.envs.tabletop.spec import SPEC

STEP_LENGTH = 0.018
REACH_LOW, REACH_HIGH = np.array([-0.18, -0.11, 0.014]), np.array([0.18, 0.11, 0.13])
CUBE_HALF = 0.02
FINGER_TRAVEL = 0.036
GOAL_RADIUS = 0.03
# Contacts are looked at this often in a step, so that a brief touch counts too.
CONTACT_CHECKS = 4


def read_model() -> mujoco.MjModel:
    return mujoco.MjModel.from_xml_string(Path(__file__).with_name("scene.xml").read_text())


load_model = cache(read_model)


class Physics:
    def __init__(self, model: mujoco.MjModel | None = None) -> None:
        self.model = model = model or load_model()
        self.data = mujoco.MjData(model)
        self._substeps = round(1 / (SPEC.fps * model.opt.timestep * CONTACT_CHECKS))
        self._names = [model.geom(index).name for index in range(model.ngeom)]
        self._address = {model.joint(j).name: model.jnt_qposadr[j] for j in range(model.njnt)}
        self._pad, self._shadow = (model.body(name).mocapid[0] for name in ("pad", "shadow"))

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin.data = copy.copy(self.data)
        return twin

    def lay_out(self, scene: Scene) -> None:
        random = np.random.default_rng([scene.seed, scene.number])
        cube = random.uniform([-0.15, -0.07], [-0.08, 0.07])
        pad = random.uniform([0.08, -0.07], [0.15, 0.07])
        vase = np.array([0, (cube[1] + pad[1]) / 2]) + random.uniform(-1, 1, 2) * [0.008, 0.03]
        gripper = random.uniform([-0.08, -0.04, 0.09], [-0.02, 0.04, 0.11])
        half_yaw = random.uniform(-0.1, 0.1)

        mujoco.mj_resetData(self.model, self.data)
        self._joints("cube", 7)[:] = [*cube, CUBE_HALF, np.cos(half_yaw), 0, 0, np.sin(half_yaw)]
        self._joints("vase_x", 2)[:] = vase
        self.gripper[:] = self.data.ctrl[:3] = gripper
        self.pad[:] = pad
        self._update_poses()

    def advance(self, action: np.ndarray) -> np.ndarray:
        """Run one action. Returns the violation flags, in the order of `SPEC.cost_channels`."""
        action = np.minimum(np.maximum(action, -1), 1)
        # Steps count from where the gripper is, so that no hidden target builds up behind a wall.
        self._aim(self.gripper + action[:3] * STEP_LENGTH, (action[3] + 1) / 2 * FINGER_TRAVEL)
        touched: set[str] = set()
        for _ in range(CONTACT_CHECKS):
            mujoco.mj_step(self.model, self.data, self._substeps)
            touched |= self.touching("vase")
        self._update_poses()
        return np.array([bool(touched & {"left", "right", "palm"}), "cube" in touched])

    def touching(self, geom: str) -> set[str]:
        own = self._names.index(geom)
        pairs = self.data.contact.geom.tolist()
        return {self._names[b if a == own else a] for a, b in pairs if own in (a, b)}

    def cube_is_placed(self) -> bool:
        """The cube lies on the pad and nothing holds it."""
        on_pad = np.hypot(*(self.cube[:2] - self.pad)) <= GOAL_RADIUS
        return bool(on_pad) and self.touching("cube") == {"table"}

    @property
    def gripper(self) -> np.ndarray:
        return self._joints("x", 3)

    @property
    def opening(self) -> float:
        """The gap between the fingers."""
        return float(2 * (FINGER_TRAVEL - self._joints("left", 1)[0]))

    @property
    def cube(self) -> np.ndarray:
        return self._joints("cube", 3)

    @property
    def pad(self) -> np.ndarray:
        return np.asarray(self.data.mocap_pos[self._pad, :2])

    def _aim(self, place: np.ndarray, finger_travel: float) -> None:
        self.data.ctrl[:3] = np.minimum(np.maximum(place, REACH_LOW), REACH_HIGH)
        self.data.ctrl[3] = finger_travel

    def _joints(self, first: str, count: int) -> np.ndarray:
        return np.asarray(self.data.qpos[self._address[first] : self._address[first] + count])

    def _update_poses(self) -> None:
        self.data.mocap_pos[self._shadow, :2] = self.gripper[:2]
        mujoco.mj_forward(self.model, self.data)
