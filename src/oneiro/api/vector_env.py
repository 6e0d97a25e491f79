"""Gymnasium's vector interface over a batch of imagined episodes.

Shapes: N environments, C cost channels.
"""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, iterate
from numpy.typing import ArrayLike

from oneiro.api.arguments import as_integer, as_numbers
from oneiro.backend.device import release_memory
from oneiro.core.errors import OneiroError
from oneiro.core.spec import Spec

# The key of the robot's state in an observation. Each camera's frame is under the camera's name.
STATE = "state"

Info = dict[str, Any]
Reward = Callable[[Any, np.ndarray, Any, Info], ArrayLike]
"""From a batch's observations, actions, next observations and info to [N] rewards."""


class Outcome(NamedTuple):
    success: np.ndarray  # [N]
    done: np.ndarray  # [N] by success or by the time limit
    costs: np.ndarray  # [N, C] probabilities of a violation


class Episodes(Protocol):
    """A fixed number of imagined episodes in one kind of world model."""

    robot: Spec
    chunk: int
    observation_space: Space[Any]
    action_space: spaces.Box
    instructions: np.ndarray  # [N] of str

    def reset(self, count: int, random: np.random.Generator) -> None:
        """Begin that many. All their randomness comes from `random`."""

    def restart(self, rows: np.ndarray) -> None:
        """Begin new episodes in these rows, and leave the others as they are."""

    def step(self, actions: np.ndarray) -> Outcome: ...

    def observe(self) -> Any:
        """The batch's observations, in arrays that the caller may change."""


class WorldModelEnv(VectorEnv[Any, Any, np.ndarray]):
    """A world model as a Gymnasium vector env. `oneiro.make_env` makes one."""

    robot: Spec
    """The robot's cameras, state, actions, rate and cost channels."""
    chunk: int
    """The robot's steps that one step of this env stands for."""

    def __init__(
        self,
        episodes: Episodes,
        num_envs: int,
        reward: Reward | None,
        autoreset_mode: AutoresetMode,
    ) -> None:
        self.num_envs, self.robot, self.chunk = num_envs, episodes.robot, episodes.chunk
        self.metadata = {"autoreset_mode": autoreset_mode, "render_modes": []}
        self.single_observation_space = episodes.observation_space
        self.single_action_space = episodes.action_space
        self.observation_space = batch_space(episodes.observation_space, num_envs)
        self.action_space = batch_space(episodes.action_space, num_envs)
        self._episodes: Episodes | None = episodes
        self._reward, self._same_step = reward, autoreset_mode == AutoresetMode.SAME_STEP
        self._action_shape = (num_envs, *episodes.action_space.shape)
        self._awaiting_reset: np.ndarray | None = None  # [N], once `reset` has been called

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, Info]:
        """Begin every episode anew. The seed fixes these episodes and all that follow them."""
        episodes = self._open_episodes()
        if options:
            raise OneiroError(f"reset takes no options, but got {options!r:.80}. Leave them out.")
        super().reset(seed=None if seed is None else as_integer(seed, "seed", least=0))
        episodes.reset(self.num_envs, self.np_random)
        self._awaiting_reset = np.zeros(self.num_envs, bool)
        return episodes.observe(), self._masked({"instruction": episodes.instructions})

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, Info]:
        """An episode terminates at its success, and is truncated at the robot's time limit."""
        episodes = self._open_episodes()
        if self._awaiting_reset is None:
            raise OneiroError("No episode has begun. Call reset() before step().")
        actions = as_numbers(actions, "The batch of actions", self._action_shape)
        before = episodes.observe() if self._reward else None
        # Rows that await their reset are stepped with the batch, and their results are discarded.
        outcome, played = episodes.step(actions), ~self._awaiting_reset
        terminated = outcome.success & played
        truncated = outcome.done & played & ~terminated
        info = {"success": terminated.copy(), "instruction": episodes.instructions.copy()}
        if self.robot.cost_channels:
            info["costs"] = outcome.costs * played[:, None]
            info["cost"] = info["costs"].max(axis=1)
        rewards = terminated
        if self._reward:
            given = self._reward(before, actions, episodes.observe(), deepcopy(info))
            rewards = as_numbers(given, "What the reward function returned", (self.num_envs,))

        ended, final = terminated | truncated, {}
        if self._same_step:
            restarting = ended
            final = self._final(episodes.observe(), info, ended) if ended.any() else {}
        else:
            restarting, self._awaiting_reset = self._awaiting_reset, ended
        if restarting.any():
            episodes.restart(np.flatnonzero(restarting))
        info = self._masked(info | {"instruction": episodes.instructions}) | final
        return episodes.observe(), np.where(played, rewards, 0.0), terminated, truncated, info

    def close_extras(self, **kwargs: Any) -> None:
        self._episodes = None
        release_memory()

    def _open_episodes(self) -> Episodes:
        if self._episodes is None:
            raise OneiroError("This env has been closed. Make another with oneiro.make_env.")
        return self._episodes

    def _masked(self, info: Info, rows: np.ndarray | None = None) -> Info:
        """Gymnasium pairs each key with `_key`, which says which environments have it."""
        rows = np.ones(self.num_envs, bool) if rows is None else rows
        return deepcopy(info) | {f"_{key}": rows.copy() for key in info}

    def _final(self, observations: Any, info: Info, ended: np.ndarray) -> Info:
        """What a reset within the step would otherwise hide."""
        last = np.full(self.num_envs, None, object)
        for row, observation in enumerate(iterate(self.observation_space, observations)):
            if ended[row]:
                last[row] = observation
        return self._masked({"final_obs": last, "final_info": self._masked(info, ended)}, ended)
