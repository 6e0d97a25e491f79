"""The rehearsal's table: `tabletop/arm`, in a room that is never quite the same twice.

ACT and Diffusion Policy read no instruction. So a card in a corner of the front picture shows the
task: black for the pad, and white for the vase.
"""

from __future__ import annotations

import copy
from functools import lru_cache
from itertools import count

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from oneiro.core.interfaces import Scene
from oneiro.envs.tabletop.arm import Arm, ArmPhysics
from oneiro.envs.tabletop.camera import RayCamera
from oneiro.envs.tabletop.spec import ARM_MAX_STEPS, ARM_SPEC, ARM_TASKS

TASK_NAMES = {instruction: name for name, instruction in ARM_TASKS.items()}
CARDS, CARD_PIXELS = {"pad": (20, 20, 20), "vase": (250, 250, 250)}, 8
SITTING_SCENES = 20
# Standard deviations between sittings: of a camera's place in metres and of its turn in degrees,
# of the light's brightness, of each of its colours, and of its slope across the picture.
CAMERA_DRIFT = {"front": (0.002, 0.15), "wrist": (0.001, 0.5)}
BRIGHTNESS, TINT, SLOPE = 0.05, 0.02, 0.03
# A teleoperator's hand is off by this many centimetres, anew every few steps.
UNSTEADY_HAND, STEADY_STEPS = np.array([0.3, 0.3, 0.15, 0.0]), 8
# A person ends the recording within this many steps of seeing that the task is done.
REACTION_STEPS = 10


class Sitting:
    """The cameras and the light, as they stay for some scenes."""

    def __init__(self, seed: int, number: int) -> None:
        random = np.random.default_rng([seed, number, SITTING_SCENES])
        self.model: mujoco.MjModel = copy.copy(Arm(["pad"]).physics.model)
        self._cameras = {}
        for name, (metres, degrees) in CAMERA_DRIFT.items():
            camera = self.model.camera(name)
            camera.pos[:] += random.normal(0, metres, 3)
            turn = Rotation.from_rotvec(random.normal(0, degrees, 3), degrees=True).as_matrix()
            camera.mat0[:] = (camera.mat0.reshape(3, 3) @ turn).ravel()
            self._cameras[name] = RayCamera(self.model, name, ARM_SPEC.height, ARM_SPEC.width)
        across = np.linspace(-1, 1, ARM_SPEC.width)[:, None]
        colour = 1 + random.normal(0, BRIGHTNESS) + random.normal(0, TINT, 3)
        self._light = colour * (1 + random.normal(0, SLOPE) * across)  # [W, 3]

    def picture(self, camera: str, data: mujoco.MjData, task: str) -> np.ndarray:
        picture = self._cameras[camera].render(data)
        if camera == "front":
            picture[:CARD_PIXELS, :CARD_PIXELS] = CARDS[task]
        return np.rint(picture * self._light).clip(0, 255).astype(np.uint8)


_sitting = lru_cache(maxsize=8)(Sitting)


class Table(Arm):
    """One episode's simulator. Scenes with the same number have the same layout and sitting."""

    def __init__(self, scene: Scene, task: str) -> None:
        super().__init__([task])
        self.scene, self.task = scene, task
        self._sitting = _sitting(scene.seed, scene.number // SITTING_SCENES)
        self.physics = ArmPhysics(self._sitting.model)
        self.reset(scene)
        self.steps = 0
        self.succeeded_at: int | None = None
        self._reaction = np.random.default_rng(scene).integers(REACTION_STEPS + 1)

    def move(self, targets: np.ndarray) -> None:
        done, _ = self.step(ARM_SPEC.action.clip(targets))
        if done and self.succeeded_at is None:
            self.succeeded_at = self.steps
        self.steps += 1

    def render(self, camera: str) -> np.ndarray:
        return self._sitting.picture(camera, self.physics.data, self.task)

    @property
    def is_over(self) -> bool:
        seen = self.succeeded_at is not None and self.steps > self.succeeded_at + self._reaction
        return bool(seen or self.steps >= ARM_MAX_STEPS)


def demonstration(scene: Scene, task: str) -> np.ndarray:
    """[T, D] a teleoperator's targets. They try again until they succeed."""
    for attempt in count():
        table, actions = Table(scene, task), []
        random = np.random.default_rng([*scene, attempt + 1])
        while not table.is_over:
            if table.steps % STEADY_STEPS == 0:
                plan = table.expert_actions(STEADY_STEPS) + random.normal(0, UNSTEADY_HAND)
            actions.append(ARM_SPEC.action.clip(plan[table.steps % STEADY_STEPS]))
            table.move(actions[-1])
        if table.succeeded_at is not None:
            break
    return np.stack(actions)
