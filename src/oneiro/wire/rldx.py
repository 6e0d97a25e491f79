"""The named parts into which RPent's `vla.predict` cuts a state and an action."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from oneiro.core.spec import Spec
from oneiro.wire import values

INSTRUCTION = "annotation.human.task_description"
ROBOCASA_STATE = {
    "state.gripper_qpos": 2,
    "state.base_position": 3,
    "state.base_rotation": 4,
    "state.end_effector_position_relative": 3,
    "state.end_effector_rotation_relative": 4,
}
ROBOCASA_ACTION = {
    "action.end_effector_position": 3,
    "action.end_effector_rotation": 3,
    "action.gripper_close": 1,
    "action.base_motion": 4,
    "action.control_mode": 1,
}
SWITCHES = ("action.gripper_close", "action.control_mode")
"""A policy gives these from 0 to 1, and the simulator takes -1 or 1."""


def video_key(camera: str) -> str:
    return f"video.{camera}"


class Parts:
    """RoboCasa's for its robot. Any other's state and action travel whole, as `vector`."""

    def __init__(self, spec: Spec) -> None:
        is_robocasa = (
            spec.action.size == sum(ROBOCASA_ACTION.values())
            and len(spec.state) in (0, sum(ROBOCASA_STATE.values()))
            and all(camera.startswith("robot0_") for camera in spec.cameras)
        )
        state = ROBOCASA_STATE if is_robocasa else {"state.vector": len(spec.state)}
        self._state = state if spec.state else {}
        self._action = ROBOCASA_ACTION if is_robocasa else {"action.vector": spec.action.size}

    def cut_state(self, state: np.ndarray) -> dict[str, np.ndarray]:
        """[S] to parts of [1, 1, size]"""
        return _cut(state[None, None].astype(np.float32), self._state)

    def join_state(self, parts: dict[str, Any]) -> np.ndarray | None:
        checked = [
            values.numbers(values.entry(parts, name), name, 1, 1, size)[0, 0]
            for name, size in self._state.items()
        ]
        return np.concatenate(checked) if checked else None

    def cut_actions(self, actions: np.ndarray) -> dict[str, np.ndarray]:
        """[K, D] to parts of [1, K, size]"""
        parts = _cut(actions[None], self._action)
        return parts | {name: (parts[name] + 1) / 2 for name in SWITCHES if name in parts}

    def join_actions(self, parts: dict[str, Any]) -> np.ndarray:
        """[K, D]"""
        joined: list[np.ndarray] = []
        for name, size in self._action.items():
            steps = len(joined[0]) if joined else None
            part = values.numbers(values.entry(parts, name), name, 1, steps, size)[0]
            joined.append(np.where(part < 0.5, -1.0, 1.0) if name in SWITCHES else part)
        return np.concatenate(joined, axis=1).astype(np.float32)


def _cut(whole: np.ndarray, sizes: Mapping[str, int]) -> dict[str, np.ndarray]:
    ends = np.cumsum(list(sizes.values()))
    return {
        name: whole[..., end - sizes[name] : end] for name, end in zip(sizes, ends, strict=True)
    }
