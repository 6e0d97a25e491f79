"""The robot that `lerobot-rollout` has connected, as a sitting drives it."""

from __future__ import annotations

from typing import Any

import numpy as np
from lerobot.rollout import RolloutContext, RolloutStrategy
from lerobot.utils import robot_utils
from lerobot.utils.feature_utils import build_dataset_frame

from oneiro.core.errors import OneiroError
from oneiro.core.spec import CAMERA_PREFIX
from oneiro.data import layout
from oneiro.robot.checks import require_robot
from oneiro.robot.controller import Reading
from oneiro.robot.session import Session

FASTEST_HOMING_SECONDS, SLOWEST_HOMING_SECONDS = 2.0, 10.0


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

    def go_home(self) -> None:
        """To the pose in which it was connected, at half of the demonstrations' top speed."""
        hardware = self._context.hardware
        if self._sent is None or not self._context.runtime.cfg.return_to_initial_position:
            return
        steps = [
            abs(hardware.initial_position[name] - sent) / most
            for name, sent, most in zip(
                self._names, self._sent, self._session.limits.step, strict=True
            )
            if name in hardware.initial_position and most > 0
        ]
        seconds = 2 * max(steps, default=0) / self._session.spec.fps
        seconds = min(max(seconds, FASTEST_HOMING_SECONDS), SLOWEST_HOMING_SECONDS)
        self._sent = None
        if steps and not RolloutStrategy.return_to_initial_position(hardware, seconds):
            raise OneiroError("The robot did not return to its first pose. Check its cables.")

    def wait(self, seconds: float) -> None:
        robot_utils.precise_sleep(seconds)
