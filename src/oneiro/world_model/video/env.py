"""A world model as an environment: the rules that turn its predictions into episodes."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from oneiro.backend.device import sent_to
from oneiro.backend.noise import Place
from oneiro.core.interfaces import Observation, Step
from oneiro.data.starts import StartBatch
from oneiro.world_model.video.config import SuccessRule
from oneiro.world_model.video.imagination import Imagination
from oneiro.world_model.video.robot import at_last_steps, mean_actions, robot_frames
from oneiro.world_model.video.success import lasting_success


class ImaginedEnv:
    """Pays 1 once success has lasted as `rule` asks, and ends the episode with that chunk.

    An episode that starts from a keyframe has only the steps that were left at that frame. It
    offers the robot's own rate and frame size, whatever the world model's are.
    """

    drops_finished = True
    """Otherwise a finished row is still observed and stepped, until it is restarted."""
    counts_earlier_steps = True
    """Otherwise an episode that starts from a keyframe gets all the steps of a whole one."""

    def __init__(
        self, imagination: Imagination, rule: SuccessRule, horizon: int | None = None
    ) -> None:
        config = imagination.world.config
        self.spec, self.max_steps = config.spec.robot, config.steps_within(horizon)
        self._world_spec = config.spec
        self.world, self.recording = imagination.world, False
        self._imagination, self._rule = imagination, rule
        self._device = imagination.world.device

    @property
    def weights(self) -> list[Tensor]:
        return [*self.world.parameters(), *self._imagination.path.derived_weights]

    def reset(
        self, starts: StartBatch, group_size: int = 1, seed: int = 0, place: Place | None = None
    ) -> Observation[Tensor]:
        self._imagination.begin(starts, group_size, seed, place)
        self._instructions = [text for text in starts.instructions for _ in range(group_size)]
        self._frames_left = np.repeat(self._frames_allowed(starts), group_size)
        rows = len(self._frames_left)
        self._recent = torch.zeros(rows, self._rule.frames - 1, device=self._device)
        latest = torch.as_tensor(starts.frames[:, -1], device=self._device)
        frames = latest.repeat_interleave(group_size, dim=0)
        return self._observe(self._imagination.rows, frames, self._imagination.first_state)

    def restart(self, rows: np.ndarray, starts: StartBatch) -> Observation[Tensor]:
        """Begin these rows again, in a batch without groups from which no row was dropped.

        The observation holds only these rows.
        """
        state = self._imagination.restart(rows, starts)
        for row, instruction in zip(rows, starts.instructions, strict=True):
            self._instructions[row] = instruction
        self._frames_left[rows] = self._frames_allowed(starts)
        self._recent = self._recent.index_fill(0, sent_to(self._device, rows), 0)
        latest = torch.as_tensor(starts.frames[:, -1], device=self._device)
        return self._observe(rows, latest, state)

    def step(self, actions: Tensor) -> Step[Tensor]:
        stride = self._world_spec.frame_stride
        actions = mean_actions(torch.as_tensor(actions, device=self._device), stride)
        steps = actions.shape[1]
        probabilities, frames, costs, state = self._imagination.advance(
            actions, steps if self.recording else 1
        )
        recent = torch.cat([self._recent, probabilities], dim=1)
        in_time = sent_to(self._device, np.arange(steps) < self._frames_left[:, None])
        success, reward = self._score(recent, in_time)
        # A broken world model must show up as a NaN reward, not pass for a failure.
        reward = reward.masked_fill((probabilities + costs.sum(dim=2)).isnan(), torch.nan)

        done = success.any(dim=1).cpu().numpy() | (self._frames_left <= steps)
        live = np.flatnonzero(~done) if self.drops_finished else np.arange(len(done))
        self._imagination.keep(live)
        self._frames_left = self._frames_left[live] - steps
        chosen = sent_to(self._device, live)
        self._recent = recent[chosen, steps:]
        recorded = robot_frames(frames, self._world_spec) if self.recording else None
        latest = frames[chosen, -1:].flatten(1, 2)
        return Step(
            reward=at_last_steps(reward, stride),
            success=at_last_steps(success, stride),
            costs=at_last_steps(costs * in_time[..., None], stride),
            done=done,
            observation=self._observe(self._imagination.rows, latest, state[chosen]),
            frames=None if recorded is None else recorded.repeat_interleave(stride, dim=1),
        )

    def _frames_allowed(self, starts: StartBatch) -> np.ndarray:
        taken = starts.steps if self.counts_earlier_steps else np.zeros_like(starts.steps)
        return -(-self.max_steps // self._world_spec.frame_stride) - taken

    def _score(self, recent: Tensor, in_time: Tensor) -> tuple[Tensor, Tensor]:
        """[B, K] success and reward, from probabilities that begin with the last chunk's end."""
        success = lasting_success(recent, self._rule) & in_time
        return success, paid_once(success)

    def _observe(self, rows: np.ndarray, frames: Tensor, state: Tensor) -> Observation[Tensor]:
        instructions = tuple(self._instructions[row] for row in rows)
        frames = robot_frames(frames, self._world_spec)
        return Observation(rows, frames, state if self.spec.state else None, instructions)


def paid_once(success: Tensor) -> Tensor:
    return (success & (success.cumsum(dim=1) == 1)).float()
