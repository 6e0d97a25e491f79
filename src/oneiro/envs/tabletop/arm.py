"""`tabletop/arm`: position targets in centimetres, 30 times a second, and two tasks."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import mujoco
import numpy as np

from oneiro.core.interfaces import Scene
from oneiro.envs.scenes import task_of
from oneiro.envs.tabletop.camera import RayCamera
from oneiro.envs.tabletop.expert import expert_action
from oneiro.envs.tabletop.physics import CUBE_HALF, FINGER_TRAVEL, STEP_LENGTH, Physics, read_model
from oneiro.envs.tabletop.spec import ARM_SPEC, ARM_TASKS

CENTIMETRES = 100
SUBSTEPS = 7
STEPS_TO_SETTLE = 12
VASE_TOP = 0.05
# How far ahead of the gripper the expert aims at full pace. The motors lag behind.
EXPERT_LEAD = 0.008
NO_VIOLATIONS = np.zeros(0, bool)


@cache
def _model() -> mujoco.MjModel:
    """The cameras see the middle rows of `tabletop`'s pictures."""
    model = read_model()
    model.opt.timestep = 1 / (ARM_SPEC.fps * SUBSTEPS)
    half_height = np.tan(np.radians(model.cam_fovy) / 2) * ARM_SPEC.height / ARM_SPEC.width
    model.cam_fovy[:] = 2 * np.degrees(np.arctan(half_height))
    return model


@cache
def _camera(name: str) -> RayCamera:
    return RayCamera(_model(), name, ARM_SPEC.height, ARM_SPEC.width)


class ArmPhysics(Physics):
    def follow(self, targets: np.ndarray) -> None:
        """Run one action. A far target is approached at a limited speed, as on a real arm."""
        *place, opening = np.asarray(targets, float) / CENTIMETRES
        ahead = place - self.gripper
        ahead /= max(1.0, np.abs(ahead).max() / STEP_LENGTH)
        self._aim(self.gripper + ahead, min(max(FINGER_TRAVEL - opening / 2, 0), FINGER_TRAVEL))
        mujoco.mj_step(self.model, self.data, SUBSTEPS)
        self._update_poses()

    def goal(self, task: str) -> np.ndarray:
        """Where the cube's centre is to lie."""
        if task == "pad":
            return np.array([*self.pad, CUBE_HALF])
        return np.array([*self._joints("vase_x", 2), VASE_TOP + CUBE_HALF])

    def is_done(self, task: str) -> bool:
        if task == "pad":
            return self.cube_is_placed()
        return self.cube[2] > VASE_TOP + CUBE_HALF - 0.003 and self.touching("cube") == {"vase"}


class Arm:
    """Scenes take turns at `tasks`. A scene's layout is the same whichever it is given."""

    def __init__(self, tasks: Sequence[str]) -> None:
        self.physics = ArmPhysics(_model())
        self._tasks, self._task, self._steps_done = tasks, tasks[0], 0

    def reset(self, scene: Scene) -> str:
        self.physics.lay_out(scene)
        self._task, self._steps_done = self._tasks[task_of(scene, len(self._tasks))], 0
        return ARM_TASKS[self._task]

    def step(self, action: np.ndarray) -> tuple[bool, np.ndarray]:
        self.physics.follow(action)
        self._steps_done = self._steps_done + 1 if self.physics.is_done(self._task) else 0
        return self._steps_done >= STEPS_TO_SETTLE, NO_VIOLATIONS

    def render(self, camera: str) -> np.ndarray:
        return _camera(camera).render(self.physics.data)

    def state(self) -> np.ndarray:
        return CENTIMETRES * np.array([*self.physics.gripper, self.physics.opening], np.float32)

    def expert_actions(self, steps: int) -> np.ndarray:
        rehearsal, actions = self.physics.fork(), []
        for _ in range(steps):
            move = expert_action(rehearsal, rehearsal.goal(self._task))
            targets = *(rehearsal.gripper + EXPERT_LEAD * move[:3]), (1 - move[3]) * FINGER_TRAVEL
            actions.append(ARM_SPEC.action.clip(CENTIMETRES * np.array(targets)))
            rehearsal.follow(actions[-1])
        return np.stack(actions)
