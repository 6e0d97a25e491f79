"""`tabletop` behind the `Simulator` interface."""

from __future__ import annotations

from functools import cache

import numpy as np

from oneiro.core.interfaces import Scene
from oneiro.envs.tabletop.camera import RayCamera
from oneiro.envs.tabletop.expert import expert_action
from oneiro.envs.tabletop.physics import Physics, load_model
from oneiro.envs.tabletop.queries import queries
from oneiro.envs.tabletop.spec import INSTRUCTION, SPEC

# A cube that merely slides across the pad is no success.
STEPS_TO_SETTLE = 4


@cache
def _camera(name: str) -> RayCamera:
    return RayCamera(load_model(), name, SPEC.height, SPEC.width)


class Tabletop:
    def __init__(self) -> None:
        self.physics = Physics()
        self.queries = queries(self.physics)
        self._steps_placed = 0

    def reset(self, scene: Scene) -> str:
        self.physics.lay_out(scene)
        self._steps_placed = 0
        return INSTRUCTION

    def step(self, action: np.ndarray) -> tuple[bool, np.ndarray]:
        violations = self.physics.advance(action)
        self._steps_placed = self._steps_placed + 1 if self.physics.cube_is_placed() else 0
        return self._steps_placed >= STEPS_TO_SETTLE, violations

    def render(self, camera: str) -> np.ndarray:
        return _camera(camera).render(self.physics.data)

    def state(self) -> np.ndarray:
        return np.array([*self.physics.gripper, self.physics.opening], np.float32)

    def expert_actions(self, steps: int) -> np.ndarray:
        rehearsal = self.physics.fork()
        actions = []
        for _ in range(steps):
            actions.append(expert_action(rehearsal))
            rehearsal.advance(actions[-1])
        return np.stack(actions)
