"""A Gymnasium env behind the `Simulator` interface."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Scene
from oneiro.core.records import from_plain, to_plain
from oneiro.core.spec import Spec
from oneiro.envs.cameras import LIBERO_CAMERAS, own_camera, require_camera, require_size
from oneiro.envs.gym import reading
from oneiro.envs.gym.making import make_env
from oneiro.envs.handle import require_action
from oneiro.envs.scenes import simulator_seed
from oneiro.envs.versions import installed_versions, renderer_in_use

USUAL_FPS, USUAL_MAX_STEPS = 10, 500
SUCCESS_KEYS = ("success", "is_success")


class GymEnv:
    """The first one is built without a `spec`, to `describe` it to the others."""

    def __init__(
        self,
        name: str,
        paths: list[str],
        instruction: str | None = None,
        spec: dict[str, Any] | None = None,
    ) -> None:
        sys.path[:0] = paths
        self._name, self._instruction = name, instruction
        self._env, self._known, self._packages = make_env(name)
        self._metadata = {**(self._attribute("metadata") or {}), **self._known.metadata}
        self._max_steps = (
            getattr(self._attribute("spec"), "max_episode_steps", None)
            or self._attribute("_max_episode_steps")
            or self._metadata.get("max_episode_steps")
        )
        if spec:
            self._spec = from_plain(Spec, spec, name)
        self.ended, self.reward = False, 0.0
        self.queries = {
            "raw_obs": self.raw_obs,
            "render_camera": self.render_camera,
            "get_camera_meta": self.get_camera_meta,
        }

    def describe(self) -> dict[str, Any]:
        space, ranges = self._env.action_space, self._known.ranges
        action = reading.read_actions(space, self._metadata, ranges, self._name)
        self.reset(Scene(0, 0))
        pictures = self._observed.pictures or {reading.ONLY_CAMERA: self._rendered()}
        if len(sizes := {picture.shape[:2] for picture in pictures.values()}) > 1:
            raise OneiroError(f"The cameras of {self._name} differ in size. Give them one size.")
        state = reading.state_names(self._observed, self._metadata, self._name)
        still = action.holding(state, self._numbers())
        if still is None and "rest_action" in self._metadata:
            still = np.array(action.rest)
        if (channels := self._metadata.get("cost_channels")) is None:
            # It may be a real arm, so it is not sent to a target that is only guessed.
            channels = () if still is None else reading.read_costs(self._advance(still))
        fps, (height, width) = self._metadata.get("render_fps"), sizes.pop()
        spec = Spec(
            tuple(pictures), height, width, action, float(fps or USUAL_FPS),
            state=state, cost_channels=tuple(channels),
        )  # fmt: skip
        used = sys.modules.keys() & {"mujoco"}  # Oneiro installs it beside any env.
        versions = installed_versions("gymnasium", *used, "numpy", *self._packages)
        versions |= renderer_in_use()
        if "version" in self._metadata:
            versions["env"] = str(self._metadata["version"])
        defaults = (
            ("render_fps", fps, USUAL_FPS),
            ("max_episode_steps", self._max_steps, USUAL_MAX_STEPS),
        )
        return {
            "spec": to_plain(spec),
            "max_steps": int(self._max_steps or USUAL_MAX_STEPS),
            "versions": versions,
            "has_expert": callable(self._attribute("expert_action")),
            "has_pose": still is not None,
            "warnings": [
                f"{self._name} has no {key} in its metadata, so it is taken to be {usual}."
                for key, given, usual in defaults
                if not given
            ],
        }

    def reset(self, scene: Scene) -> str:
        reply = self._env.reset(seed=simulator_seed(scene))
        if not (isinstance(reply, tuple) and len(reply) == 2 and isinstance(reply[1], Mapping)):
            raise OneiroError(f"The reset of {self._name} must return (observation, info).")
        self._observed = reading.read_observation(reply[0], self._known.cameras)
        self.ended, self._steps, self._has_verdict = False, 0, False
        said = (
            reply[1].get("instruction"),
            *self._observed.texts,
            self._metadata.get("instruction"),
        )
        # With none, the name labels the task. `rollout.instructions` keeps it from being a prompt.
        return str(self._instruction or next(filter(None, said), self._name))

    def step(self, action: np.ndarray) -> tuple[bool, np.ndarray]:
        require_action(action, self._spec.action.size, self._name)
        info = self._advance(action)  # Not clipped: an env may take more than it declares.
        verdicts = [info[key] for key in SUCCESS_KEYS if key in info]
        self._has_verdict |= bool(verdicts)
        if not self._has_verdict and (
            self.ended or self._steps >= (self._max_steps or USUAL_MAX_STEPS)
        ):
            raise OneiroError(
                f"An episode of {self._name} ended, and no step said whether it succeeded. "
                "Put `success` or `is_success` in the step's info."
            )
        costs, channels = reading.read_costs(info), self._spec.cost_channels
        if unknown := sorted(costs.keys() - channels):
            raise OneiroError(
                f"{self._name} reported the cost '{unknown[0]}', which it did not at first. "
                "List all channels as `cost_channels` in its metadata."
            )
        return any(verdicts), np.array([costs.get(name, False) for name in channels], bool)

    def render(self, camera: str) -> np.ndarray:
        require_camera(camera, self._spec.cameras)
        picture = (
            self._observed.pictures.get(camera) if self._observed.pictures else self._rendered()
        )
        size = self._spec.height, self._spec.width
        if picture is None or picture.shape[:2] != size:
            raise OneiroError(
                f"{self._name} no longer gives '{camera}' as {size[0]}x{size[1]} uint8 RGB. "
                "Its observations must keep their form."
            )
        return picture

    def state(self) -> np.ndarray:
        state = self._numbers()
        if len(state) != len(self._spec.state) or not np.isfinite(state).all():
            raise OneiroError(
                f"The state of {self._name} is no longer {len(self._spec.state)} finite numbers. "
                "Check its observations."
            )
        return state

    def expert_actions(self, steps: int) -> np.ndarray:
        """Only the next one: an env cannot be asked to look ahead."""
        if not callable(expert := self._attribute("expert_action")):
            raise OneiroError(f"{self._name} has no method expert_action. Give a policy.")
        return np.asarray(expert(), np.float32)[None]

    def raw_obs(self) -> dict[str, Any]:
        """As in LIBERO, pictures are bottom row first."""
        pictures = {name: self.render(name)[::-1] for name in self._spec.cameras}
        pictures |= dict(zip(LIBERO_CAMERAS, list(pictures.values()), strict=False))
        return self._observed.numbers | {f"{name}_image": image for name, image in pictures.items()}

    def render_camera(self, camera_name: str, height: int, width: int, depth: bool = False) -> Any:
        """The env's own method if it has one, and otherwise its frame, by nearest pixels."""
        require_size(height, width)
        name = own_camera(camera_name, self._spec.cameras)
        if own := self._attribute("render_camera"):
            return own(name, height, width, depth)
        if depth:
            raise OneiroError(f"{self._name} gives no depth. Give it a method render_camera.")
        rows = ((np.arange(height) + 0.5) * self._spec.height / height).astype(int)
        columns = ((np.arange(width) + 0.5) * self._spec.width / width).astype(int)
        return self.render(name)[rows[::-1, None], columns]

    def get_camera_meta(self, camera_name: str, height: int, width: int) -> Any:
        require_size(height, width)
        if not (own := self._attribute("get_camera_meta")):
            raise OneiroError(
                f"{self._name} does not describe its cameras. Give it a method get_camera_meta."
            )
        return own(own_camera(camera_name, self._spec.cameras), height, width)

    def _advance(self, action: np.ndarray) -> Mapping[str, Any]:
        reply = self._env.step(action.astype(getattr(self._env.action_space, "dtype", np.float32)))
        if not (isinstance(reply, tuple) and len(reply) == 5 and isinstance(reply[4], Mapping)):
            raise OneiroError(
                f"The step of {self._name} must return "
                "(observation, reward, terminated, truncated, info)."
            )
        self._observed = reading.read_observation(reply[0], self._known.cameras)
        self.reward, self.ended = reading.read_reward(reply[1]), bool(reply[2] or reply[3])
        self._steps += 1
        return reply[4]

    def _numbers(self) -> np.ndarray:
        return np.concatenate([np.zeros(0), *self._observed.numbers.values()]).astype(np.float32)

    def _rendered(self) -> np.ndarray:
        try:
            picture = np.asarray(self._env.render())
        except (AttributeError, NotImplementedError):
            picture = np.zeros(0)
        if not reading.is_picture(picture):
            raise OneiroError(
                f"{self._name} gives no frames. Put H x W x 3 uint8 images in its observation, "
                "or build it with render_mode='rgb_array'."
            )
        return picture

    def _attribute(self, name: str) -> Any:
        """Of the env, or of one that it wraps."""
        env = self._env
        while env is not None and getattr(env, name, None) is None:
            env = vars(env).get("env")
        return getattr(env, name, None)
