"""Playing episodes in a video world model and keeping what it imagined."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from oneiro.core.interfaces import Observation, Step
from oneiro.data.episode import Episode
from oneiro.data.starts import StartBatch
from oneiro.rollout.actors import replaying
from oneiro.rollout.loop import Actor, roll_out
from oneiro.world_model.video.config import CHUNK, VIOLATION_THRESHOLD
from oneiro.world_model.video.imagination import Imagination
from oneiro.world_model.video.success import succeeds


@dataclass(frozen=True)
class RolloutBatch:
    """What to play: `group_size` consecutive rows from each initial state."""

    starts: StartBatch
    group_size: int
    act: Actor
    lengths: np.ndarray
    """[rows] the steps after which each row ends at the latest"""


class Trajectory(NamedTuple):
    """T actions, and what the world model imagined after each."""

    actions: np.ndarray  # [T, D]
    frames: np.ndarray  # [T, V, H, W, 3], or only each chunk's last if they were not recorded
    success: np.ndarray  # [T] probabilities
    violated: np.ndarray  # [T, C]
    states: np.ndarray  # [chunks, S] at the end of each chunk


class _FreeRunningEnv:
    """A world model at its own frame rate and size, whose reward is its probability of success.

    Unlike `ImaginedEnv` it goes on after a success: for one chunk, to show that success lasting,
    or without `until_success` for each row's whole length.
    """

    def __init__(
        self, imagination: Imagination, lengths: np.ndarray, record: bool, until_success: bool
    ) -> None:
        config = imagination.world.config
        self.spec, self.max_steps, self._rule = config.spec, int(lengths.max()), config.success
        self._imagination, self._device = imagination, imagination.world.device
        self._lengths, self._record, self._until_success = lengths, record, until_success

    def reset(self, starts: StartBatch, group_size: int = 1, seed: int = 0) -> Observation[Tensor]:
        self._imagination.begin(starts, group_size, seed)
        self._instructions = [text for text in starts.instructions for _ in range(group_size)]
        self._history = np.zeros((len(self._lengths), 0), np.float32)  # [B, steps] probabilities
        frames = torch.as_tensor(starts.frames[:, -1].repeat(group_size, 0), device=self._device)
        return self._observe(frames, self._imagination.first_state)

    def step(self, actions: Tensor) -> Step[Tensor]:
        probabilities, frames, costs, state = self._imagination.advance(
            torch.as_tensor(actions, device=self._device), actions.shape[1] if self._record else 1
        )
        history = np.concatenate([self._history, probabilities.cpu().numpy()], axis=1)
        done = self._lengths[self._imagination.rows] <= history.shape[1]
        if self._until_success:
            done |= [succeeds(earlier, self._rule) for earlier in self._history]
        live = np.flatnonzero(~done)
        self._imagination.keep(live)
        self._history, chosen = history[live], torch.as_tensor(live)
        return Step(
            reward=probabilities,
            success=probabilities > self._rule.threshold,
            costs=costs,
            done=done,
            observation=self._observe(frames[chosen, -1], state[chosen]),
            frames=frames,
            states=state[:, None],
        )

    def _observe(self, frames: Tensor, state: Tensor) -> Observation[Tensor]:
        rows = self._imagination.rows
        instructions = tuple(self._instructions[row] for row in rows)
        return Observation(rows, frames, state if self.spec.state else None, instructions)


def imagine(
    imagination: Imagination,
    batch: RolloutBatch,
    seed: int,
    *,
    record: bool,
    until_success: bool = True,
) -> list[Trajectory]:
    """One trajectory of whole chunks for each row."""
    env = _FreeRunningEnv(imagination, batch.lengths, record, until_success)
    first = env.reset(batch.starts, batch.group_size, seed)
    chunks: dict[int, list[list[np.ndarray]]] = defaultdict(list)
    finished = {}
    for observation, actions, step in roll_out(env, first, batch.act):
        fields = actions, step.frames, step.reward, step.costs > VIOLATION_THRESHOLD, step.states
        arrays = [torch.as_tensor(field).cpu().numpy() for field in fields]
        for position, row in enumerate(observation.rows.tolist()):
            # Copies, since a view would keep the whole batch's frames in memory.
            chunks[row].append([array[position].copy() for array in arrays])
            if step.done[position]:
                finished[row] = Trajectory(*map(np.concatenate, zip(*chunks.pop(row), strict=True)))
    return [finished[row] for row in range(len(finished))]


def imagine_episodes(imagination: Imagination, batch: RolloutBatch, seed: int) -> list[Episode]:
    """The same as episodes for a dataset, which begin with the real frame of their start."""
    threshold, episodes = imagination.world.config.success.threshold, []
    trajectories = imagine(imagination, batch, seed, record=True)
    for row, (actions, frames, success, violated, _) in enumerate(trajectories):
        start = row // batch.group_size
        frames = np.concatenate([batch.starts.frames[start, -1:], frames[:-1]])
        instruction = batch.starts.instructions[start]
        states = np.zeros((len(actions), 0), np.float32)
        episodes.append(
            Episode(instruction, frames, states, actions, success > threshold, violated)
        )
    return episodes


def replay_actions(
    imagination: Imagination, starts: StartBatch, scripts: Sequence[np.ndarray], seed: int = 0
) -> list[Trajectory]:
    """Open loop: each initial state plays all of its [T, D] actions, one for each frame."""
    lengths = np.array([len(script) for script in scripts])
    act = replaying(scripts, CHUNK, imagination.world.config.spec.action, lengths.max())
    batch = RolloutBatch(starts, 1, act, lengths)
    played = imagine(imagination, batch, seed, record=True, until_success=False)
    return [
        Trajectory(actions[:end], frames[:end], success[:end], violated[:end], states)
        for (actions, frames, success, violated, states), end in zip(played, lengths, strict=True)
    ]
