"""LIBERO behind the `Simulator` interface."""

from __future__ import annotations

import gc
import random
from pathlib import Path
from typing import Any

import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Scene
from oneiro.core.libero import LIBERO_CONTROLLER
from oneiro.core.libero import LIBERO_ENV as SPEC
from oneiro.envs.cameras import LIBERO_CAMERAS, require_camera
from oneiro.envs.handle import require_action
from oneiro.envs.libero.arm import LeanArm
from oneiro.envs.libero.compiling import Compiler
from oneiro.envs.libero.controller import installed_controller
from oneiro.envs.libero.expert import Expert, expert_for
from oneiro.envs.libero.init_states import read_init_states
from oneiro.envs.libero.lookahead import in_a_fork
from oneiro.envs.libero.package import configure
from oneiro.envs.libero.stepping import lean_step
from oneiro.envs.renderer import Renderer
from oneiro.envs.scenes import init_state_of, simulator_seed, task_of

# Objects start in the air, and the fingers half shut. RLinf and RPent wait this long.
SETTLE_STEPS = 15
LAYOUT_ATTEMPTS = 20
CAMERAS = dict(zip(SPEC.cameras, LIBERO_CAMERAS, strict=True))
SHUTTER = "oneiro_shutter"


class Libero:
    """`tasks` are a `Catalog`'s. Only one of them is built at a time."""

    def __init__(self, tasks: list[dict[str, Any]], side: int = SPEC.height) -> None:
        configure()
        self._tasks, self._side = tasks, side
        self._task: dict[str, Any] | None = None
        self._renderer, self._compiler = Renderer(), Compiler()
        self._expert: Expert | None = None
        self._laid_out = False
        self._has_usual_arm = installed_controller() == LIBERO_CONTROLLER
        self.queries = {
            "raw_obs": self.raw_obs,
            "render_camera": self.render_camera,
            "get_camera_meta": self._renderer.camera_meta,
        }

    def reset(self, scene: Scene) -> str:
        task, self._laid_out = self._tasks[task_of(scene, len(self._tasks))], False
        if task is not self._task:
            if self._task:
                self.env.close()
            self._task = None
            self._build(task["file"])
            _freeze_live_objects()
            self._task = task
        self._lay_out(simulator_seed(scene))
        self._renderer.attach(self.env.sim, scenery=task["file"])
        self._laid_out = True
        if "init_file" in task:
            self._restore(Path(task["init_file"]), scene, task["once"])
        self._arm = self._lean_arm()
        for _ in range(SETTLE_STEPS):
            self.observation = lean_step(self.env, np.array(SPEC.action.rest), self._arm)[0]
        self._expert = expert_for(self.env.parsed_problem["goal_state"], self.observation)
        return str(task["instruction"])

    def step(self, action: np.ndarray) -> tuple[bool, np.ndarray]:
        require_action(action, SPEC.action.size, "LIBERO")
        outcome = lean_step(self.env, action.astype(np.float64), self._arm)
        self.observation, _, success, self.info = outcome
        if self._expert:
            self._expert.follow(self.observation)
        return bool(success), np.zeros(0, bool)

    def render(self, camera: str) -> np.ndarray:
        """Turned by 180 degrees, as in the released datasets: upright, but mirrored."""
        picture, _ = self._sensed(CAMERAS[require_camera(camera, SPEC.cameras)])
        return np.asarray(picture[::-1, ::-1])

    def state(self) -> np.ndarray:
        position, turn, fingers = (
            self.observation[f"robot0_{key}"] for key in ("eef_pos", "eef_quat", "gripper_qpos")
        )
        return np.concatenate([position, axis_angle(turn), fingers]).astype(np.float32)

    def expert_actions(self, steps: int) -> np.ndarray:
        if (expert := self._expert) is None:
            raise OneiroError("The scripted expert cannot do this task. Give a policy.")

        def play() -> np.ndarray:
            actions = []
            for _ in range(steps):
                actions.append(expert.action(self.observation))
                self.step(actions[-1])
            return np.stack(actions)

        return in_a_fork(play)

    def raw_obs(self) -> dict[str, Any]:
        raw = {key: value for key, value in self.observation.items() if SHUTTER not in key}
        for camera in LIBERO_CAMERAS:
            image, depth = self._sensed(camera, depth=True)
            raw |= {f"{camera}_image": image, f"{camera}_depth": depth[..., None]}
        return raw

    def render_camera(self, camera_name: str, height: int, width: int, depth: bool = False) -> Any:
        picture, depths = self._renderer.present(camera_name, height, width, depth)
        return [picture, depths] if depth else picture

    def _lean_arm(self) -> LeanArm | None:
        return LeanArm(self.env.robots[0]) if self._has_usual_arm else None

    def _sensed(self, camera: str, depth: bool = False) -> list[Any]:
        """The picture and the depth that LIBERO's own observation would hold."""
        return self._renderer.captured(camera, self._side, self._side, depth)

    def _build(self, file: str) -> None:
        from libero.libero.envs.env_wrapper import ControlEnv
        from robosuite.utils.observables import Observable, sensor

        def build() -> Any:
            # Without ignore_done it would raise after 1000 steps.
            return ControlEnv(
                file, use_camera_obs=False, has_offscreen_renderer=False, ignore_done=True
            )

        with self._compiler.in_robosuite():
            self._wrapper = _with_retries(build)
        self.env = self._wrapper.env
        self._own_samplers = len(self.env.object_property_initializers)

        # robosuite takes its pictures when it reads its sensors, which can be a little before a
        # step ends. A sensor of our own keeps that same moment, to be drawn only if it is wanted.
        @sensor(modality=SHUTTER)
        def shutter(_cache: Any) -> float:
            for camera in LIBERO_CAMERAS if self._laid_out else ():
                self._renderer.capture(camera)
            return 0.0

        self.env.add_observable(Observable(SHUTTER, shutter, sampling_rate=self.env.control_freq))

    def _lay_out(self, seed: int) -> None:
        """An init state leaves out the furniture, which every reset draws anew."""
        # Each reset adds samplers for drawers and knobs, whose draws would shift all later ones.
        del self.env.object_property_initializers[self._own_samplers :]
        random.seed(seed)
        self.env.seed(seed)
        # The wrapper's own reset swallows every error, and tries again for ever.
        with self._compiler.in_robosuite():
            _with_retries(self.env.reset)

    def _restore(self, path: Path, scene: Scene, once: bool) -> None:
        states, size = read_init_states(path), len(self._wrapper.get_sim_state())
        if states.shape[1] != size:
            raise OneiroError(
                f"The init states in {path} have {states.shape[1]} numbers, but this task's scene "
                f"has {size}. Check --init-states."
            )
        if (number := init_state_of(scene, len(self._tasks), len(states), once)) is not None:
            self._wrapper.set_init_state(states[number])


def axis_angle(quaternion: np.ndarray) -> np.ndarray:
    """From x, y, z, w. The hand rests near a half turn, so wrapping there would flip the sign."""
    w = np.clip(quaternion[3], -1, 1)
    sine = np.sqrt(1 - w * w)
    return np.asarray(quaternion[:3] * 2 * np.arccos(w) / sine) if sine else np.zeros(3)


def _freeze_live_objects() -> None:
    """Each reset collects garbage, and would search all that is loaded. A closed env must go."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()


def _with_retries(lay_out: Any) -> Any:
    from robosuite.utils.errors import RandomizationError

    for _ in range(LAYOUT_ATTEMPTS):
        try:
            return lay_out()
        except RandomizationError:
            continue
        except FileNotFoundError as error:
            raise OneiroError(
                f"LIBERO lacks the asset {error.filename}. Run `oneiro setup` again, with "
                "--assets DIR if they cannot be downloaded."
            ) from None
    raise OneiroError(
        f"LIBERO found no room for its objects in {LAYOUT_ATTEMPTS} layouts. "
        "Widen the regions in the task's BDDL file."
    )
