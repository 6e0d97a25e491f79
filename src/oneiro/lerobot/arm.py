"""The robot that `lerobot-rollout` has connected, as a sitting drives it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from lerobot.rollout import RolloutContext
from lerobot.utils import robot_utils
from lerobot.utils.feature_utils import build_dataset_frame

from oneiro.core.errors import OneiroError
from oneiro.core.spec import CAMERA_PREFIX
from oneiro.data import layout
from oneiro.robot.checks import require_robot
from oneiro.robot.controller import Reading
from oneiro.robot.session import Session

FASTEST_HOMING_SECONDS, SLOWEST_HOMING_SECONDS = 2.0, 10.0
HOMING_RATE = 50


class LeRobotArm:
    def __init__(self, context: RolloutContext, session: Session) -> None:
        self._context, self._session = context, session
        self._robot, features = context.hardware.robot_wrapper, context.data.dataset_features
        self._pictures = {
            key.removeprefix(CAMERA_PREFIX): tuple(feature["shape"][:2])
            for key, feature in features.items()
            if key.startswith(CAMERA_PREFIX)
        }
        self._names = context.data.ordered_action_keys
        state = features.get(layout.STATE, {}).get("names", ())
        fps = context.runtime.cfg.fps
        require_robot(session, self._robot.robot_type, fps, self._pictures, self._names, state)
        self._observed: dict[str, Any] = {}
        self._sent: np.ndarray | None = None

    @property
    def is_away(self) -> bool:
        return self._sent is not None

    def observe(self) -> Reading:
        self._observed = self._robot.get_observation()
        processed = self._context.processors.robot_observation_processor(self._observed)
        for camera, size in self._pictures.items():
            if np.shape(processed.get(camera, 0))[:2] != size:
                raise OneiroError(f"The camera {camera} gave no whole picture. Check its cable.")
        return build_dataset_frame(self._context.data.dataset_features, processed, "observation")

    def send(self, action: np.ndarray) -> None:
        named = dict(zip(self._names, action.tolist(), strict=True))
        self._sent = action
        self._robot.send_action(
            self._context.processors.robot_action_processor((named, self._observed))
        )

    def hold(self) -> None:
        """A target stays in force by itself, but a velocity must be set to 0."""
        is_target = self._session.spec.action.is_absolute
        if self._sent is None or self._robot.hardware_failure:
            return
        if self._robot.supports_command_hold:
            self._robot.inner.hold()
        elif self._sent[~is_target].any():
            self.send(np.where(is_target, self._sent, 0))

    def go_home(self, halted: Callable[[], bool]) -> bool:
        """To the pose in which it was connected. LeRobot's own way there cannot be halted."""
        if self._sent is None or not self._context.runtime.cfg.return_to_initial_position:
            return True
        first, spec = self._context.hardware.initial_position, self._session.spec
        self._observed = self._robot.get_observation()
        start = np.where(spec.action.is_absolute, self._sent, 0)
        end = start.copy()
        for number, name in enumerate(self._names):
            if name in first and spec.action.is_absolute[number]:
                start[number], end[number] = self._observed[name], first[name]
        if not np.isfinite([start, end]).all():
            raise OneiroError("The robot's pose is NaN or infinite. Check its motors and cables.")
        # At half of the demonstrations' top speed, unless that would take very long.
        most = np.array(self._session.limits.step)
        steps = np.max(np.abs(end - start)[most > 0] / most[most > 0], initial=0)
        seconds = np.clip(2 * steps / spec.fps, FASTEST_HOMING_SECONDS, SLOWEST_HOMING_SECONDS)
        for target in np.linspace(start, end, round(seconds * HOMING_RATE) + 1)[1:]:
            if halted():
                return False
            self.send(target)
            self.wait(1 / HOMING_RATE)
        self._sent = None
        return True

    def wait(self, seconds: float) -> None:
        robot_utils.precise_sleep(seconds)
