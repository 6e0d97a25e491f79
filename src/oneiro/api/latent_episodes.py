"""Episodes in a latent world model, which observe its latent state and take residuals.

Shapes: M members of the ensemble, N episodes, Z latent size, E events.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces

from oneiro.api.vector_env import Outcome
from oneiro.world_model.latent.model import LatentWorld
from oneiro.world_model.latent.transitions import FOLDS, Transitions, held_out


class LatentEpisodes:
    """Each begins as a recorded episode did, and is played by the member that never saw that."""

    def __init__(self, world: LatentWorld, data: Transitions) -> None:
        config = world.config
        self._world, self._data = world, data
        self.robot, self.chunk = config.spec, config.chunk
        self.observation_space: Space[Any] = spaces.Box(
            -np.inf, np.inf, (world.projection.size,), np.float32
        )
        self.action_space: spaces.Box = spaces.Box(-1, 1, (config.spec.action.size,), np.float32)
        self.instructions = np.empty(0, object)
        # The task -1 stands for an instruction that the world model does not list.
        self._task_names = np.array([*config.instructions, ""], object)

    def reset(self, count: int, random: np.random.Generator) -> None:
        self._random = random
        self._latents = self._data.latents.new_empty(count, self._world.projection.size)
        self._members = self._data.folds.new_empty(count)
        self._steps, self.instructions = np.empty(count, int), np.empty(count, object)
        self.restart(np.arange(count))

    def restart(self, rows: np.ndarray) -> None:
        data = self._data
        first = data.first_rows[self._random.integers(len(data.first_rows), size=len(rows))]
        self._latents[rows], self._members[rows] = data.latents[first], data.folds[first]
        self._steps[rows] = 0
        self.instructions[rows] = self._task_names[data.tasks[first].cpu().numpy()]

    @torch.no_grad()
    def step(self, actions: np.ndarray) -> Outcome:
        residuals = torch.as_tensor(actions, device=self._latents.device).clamp(-1, 1)
        latents = self._latents.expand(FOLDS, -1, -1)  # [M, N, Z]
        rollout = self._world.imagine(latents, lambda _: residuals.expand(FOLDS, -1, -1), steps=1)
        self._latents = held_out(rollout.latents[-1], self._members)
        events = held_out(rollout.events[-1], self._members).cpu().numpy()  # [N, E]
        self._steps += 1
        success = self._random.random(len(events)) < events[:, 0]
        done = success | (self._steps >= self._world.config.horizon)
        return Outcome(success, done, costs=events[:, 2:])

    def observe(self) -> np.ndarray:
        return self._latents.cpu().numpy().copy()
