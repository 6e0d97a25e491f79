"""Episodes in a video world model, which observe frames and state and take the robot's actions."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from oneiro.api.vector_env import STATE, Outcome
from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Observation
from oneiro.data.starts import StartBatch, StartPool
from oneiro.world_model.video.env import ImaginedEnv


class VideoEpisodes:
    def __init__(self, env: ImaginedEnv, starts: StartPool, chunk: int) -> None:
        env.drops_finished = False
        self._env, self._starts = env, starts
        self.robot, self.chunk = env.spec, chunk
        robot, frame = env.spec, (env.spec.height, env.spec.width, 3)
        parts: dict[str, Space[Any]] = {
            camera: spaces.Box(0, 255, frame, np.uint8) for camera in robot.cameras
        }
        if robot.state:
            parts[STATE] = spaces.Box(-np.inf, np.inf, (len(robot.state),), np.float32)
        self.observation_space: Space[Any] = spaces.Dict(parts)
        low = np.array([robot.action.low] * chunk, np.float32)
        high = np.array([robot.action.high] * chunk, np.float32)
        self.action_space: spaces.Box = spaces.Box(low, high)
        self.instructions = np.empty(0, object)

    def reset(self, count: int, random: np.random.Generator) -> None:
        self._random = random
        first = self._env.reset(self._draw(count), seed=self._seed())
        self._arrays = self._as_arrays(first)
        self.instructions = np.array(first.instructions, object)

    def restart(self, rows: np.ndarray) -> None:
        first = self._env.restart(rows, self._draw(len(rows)))
        for name, values in self._as_arrays(first).items():
            self._arrays[name][rows] = values
        self.instructions[rows] = first.instructions

    def step(self, actions: np.ndarray) -> Outcome:
        step = self._env.step(torch.from_numpy(actions))
        if step.reward.isnan().any():
            raise OneiroError(
                "The world model predicted NaN. Keep the actions within action_space, and check "
                "the model with `oneiro audit`."
            )
        self._arrays = self._as_arrays(step.observation)
        success, costs = step.success.any(dim=1), step.costs.amax(dim=1)
        return Outcome(success.cpu().numpy(), step.done, costs.cpu().numpy())

    def observe(self) -> dict[str, np.ndarray]:
        return {name: values.copy() for name, values in self._arrays.items()}

    def _as_arrays(self, observation: Observation[Tensor]) -> dict[str, np.ndarray]:
        parts = dict(zip(self.robot.cameras, observation.frames.unbind(1), strict=True))
        if observation.state is not None:
            parts[STATE] = observation.state
        return {name: values.cpu().numpy().copy() for name, values in parts.items()}

    def _draw(self, count: int) -> StartBatch:
        return self._starts.draw(count, keyframe_share=0.0, seed=self._seed())

    def _seed(self) -> int:
        return int(self._random.integers(2**63))
