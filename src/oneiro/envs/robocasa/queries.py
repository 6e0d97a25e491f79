"""RoboCasa's answers to what RPent asks of it. Pictures are bottom row first."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.envs.cameras import depth_range
from oneiro.envs.renderer import Renderer
from oneiro.envs.robocasa import criteria
from oneiro.envs.robocasa.spec import PARTS


class Queries:
    """About one episode."""

    def __init__(self, env: Any, renderer: Renderer, observation: Mapping[str, Any]) -> None:
        self._env, self._renderer = env, renderer
        self.observation = observation
        self.outcome: list[Any] = [0.0, False, {}]

    def table(self) -> dict[str, Callable[..., Any]]:
        answers: tuple[Callable[..., Any], ...] = (
            self.raw_obs, self.last_step, self.check_success, self.render_camera,
            self.get_camera_meta, self.get_camera_transform, self.get_ep_meta, self.grasp_contact,
            self.reassemble_env_action, self.get_success_criteria_text, self.get_task_progress,
        )  # fmt: skip
        return {answer.__name__: answer for answer in answers}

    def raw_obs(self) -> dict[str, Any]:
        return dict(self.observation)

    def last_step(self) -> list[Any]:
        """Its reward, done and info."""
        return list(_as_json(self.outcome))

    def check_success(self) -> bool:
        return bool(self._env._check_success())

    def render_camera(self, camera_name: str, height: int, width: int, depth: bool = False) -> Any:
        """The picture, or the picture and its depth in metres."""
        picture, scaled = self._renderer.present(camera_name, height, width, depth)
        if not depth:
            return picture
        near, far = depth_range(self._renderer.model)
        scaled = np.nan_to_num(scaled, nan=1).clip(0, 1)
        return [picture, near / (1 - scaled * (1 - near / far))]

    def get_camera_meta(self, camera_name: str, height: int, width: int) -> dict[str, Any]:
        meta = self._renderer.camera_meta(camera_name, height, width)
        meta["intrinsic"] = meta.pop("intrinsic_K")
        return meta

    def get_camera_transform(self, camera_name: str, height: int, width: int) -> np.ndarray:
        """[4, 4] from (column * z, row * z, z, 1) in the upright picture to the world."""
        meta, to_camera = self.get_camera_meta(camera_name, height, width), np.eye(4)
        to_camera[:3, :3] = np.linalg.inv(meta["intrinsic"])
        return np.asarray(meta["extrinsic_cam2world"] @ to_camera)

    def get_ep_meta(self) -> dict[str, Any]:
        return dict(_as_json(self._env.get_ep_meta()))

    def grasp_contact(self) -> list[Any]:
        """Whether both finger pads touch one object, and its name."""
        gripper = self._env.robots[0].gripper
        for name, thing in self._env.objects.items():
            if self._env._check_grasp(gripper, thing):
                return [True, name]
        return [False, None]

    def reassemble_env_action(self, parts: Mapping[str, Any]) -> np.ndarray:
        numbers = []
        for part, names in PARTS.items():
            try:
                numbers.append(np.array(parts[f"robot0_{part}"], float).reshape(len(names)))
                if not np.isfinite(numbers[-1]).all():
                    raise ValueError
            except (LookupError, TypeError, ValueError, OverflowError):
                raise OneiroError(
                    f"The action needs 'robot0_{part}', with {len(names)} finite numbers."
                ) from None
        return np.concatenate(numbers)

    def get_success_criteria_text(self) -> str:
        return criteria.source_text(self._env)

    def get_task_progress(self) -> dict[str, Any]:
        return criteria.progress(self._env)


def _as_json(value: Any) -> Any:
    """Scene descriptions hold arrays, and now and then one of RoboCasa's own objects."""

    def plain(item: Any) -> Any:
        return item.tolist() if isinstance(item, (np.ndarray, np.generic)) else str(item)

    return json.loads(json.dumps(value, default=plain))
