"""A frozen policy that LeRobot itself runs, through its processors and its `select_action`.

Shapes: B rows, K actions in a chunk, D action size.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from oneiro.backend.noise import SceneNoise
from oneiro.backend.passes import InPasses
from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Noise, Observation, Scene
from oneiro.data.layout import ACTION
from oneiro.policies.acting import require_earlier
from oneiro.policies.in_lerobot.checkpoint import LeRobotCheckpoint
from oneiro.policies.in_lerobot.network import build_parts, guarded
from oneiro.policies.in_lerobot.seeding import SeededRows

PASS_ROWS = 32
ENSEMBLER = "temporal_ensembler"


class LeRobotPolicy:
    """It keeps nothing between calls, so any episodes can share a batch."""

    def __init__(self, checkpoint: LeRobotCheckpoint, device: torch.device) -> None:
        self.spec, self.chunk = checkpoint.config.spec, checkpoint.config.chunk
        self._checkpoint, self._device, self._seeded = checkpoint, device, SeededRows(device)
        self._network, self._before, self._after = build_parts(checkpoint, device)

    def act(self, observation: Observation[Any], noise: Noise | None = None) -> np.ndarray:
        work = partial(self._plan, observation)
        if self._checkpoint.is_ensembled:
            if not observation.memory:
                raise OneiroError(
                    f"{self._checkpoint.folder} averages its plans over an episode. Call it within "
                    "a session, or turn that off with a --vla.chunk above 1."
                )
            # A pass that runs out of memory is repeated, and must start from the same averages.
            ensemblers = [own.get(ENSEMBLER) for own in observation.memory]
            work = partial(self._ensembled, observation, ensemblers)

        def plan(rows: Tensor, seeds: Tensor) -> tuple[Tensor]:
            return (self._seeded(work, rows, seeds),)

        rows = torch.arange(len(observation.rows))
        seeds = seeds_from(noise, observation.rows) if noise else torch.zeros_like(rows)
        with torch.inference_mode(), guarded(self._checkpoint.folder, "run"):
            return InPasses(plan, PASS_ROWS, "run the policy on")(rows, seeds)[0].numpy()

    def actor(self, scenes: Sequence[Scene], chunk: int) -> Callable[[Observation[Any]], Any]:
        noise, calls, history = SceneNoise(scenes), count(), self._checkpoint.history
        memories: list[dict[str, Any]] = [{} for _ in scenes]

        def act(observation: Observation[Any]) -> np.ndarray:
            require_earlier(observation, history, next(calls), self._checkpoint.folder)
            memory = tuple(memories[row] for row in observation.rows)
            return self.act(replace(observation, memory=memory), noise)[:, :chunk]

        return act

    def _plan(self, observation: Observation[Any], rows: Tensor) -> Tensor:
        """[B, K, D] as if an episode began with the oldest observation that the policy reads."""
        network = self._network
        self._reset()
        *earlier, latest = (*observation.earlier, observation)[-self._checkpoint.history :]
        for moment in earlier:
            # While an action is queued, LeRobot only remembers what it is shown.
            network._queues[ACTION].append(torch.zeros(len(rows), self.spec.action.size))
            network.select_action(self._batch(moment, rows, observation.instructions))
        batch = self._batch(latest, rows, observation.instructions)
        actions = [self._next_action(batch)]
        if (planned := 1 + network.count_queued_actions()) < self.chunk:
            raise OneiroError(
                f"{self._checkpoint.folder} planned {planned} actions, and {self.chunk} are to be "
                f"run. Pass --vla.chunk {planned}."
            )
        actions += [self._next_action(batch) for _ in range(self.chunk - 1)]
        return torch.stack(actions, dim=1).float().cpu()

    def _ensembled(
        self, observation: Observation[Any], ensemblers: Sequence[Any], rows: Tensor
    ) -> Tensor:
        """[B, 1, D]. LeRobot's ensembler takes all its rows to be at one step, so each has one."""
        self._reset()
        batch = self._batch(observation, rows, observation.instructions)
        actions = []
        for row, plan in zip(rows.tolist(), self._network.predict_action_chunk(batch), strict=True):
            ensembler = deepcopy(ensemblers[row] or self._network.temporal_ensembler)
            actions.append(ensembler.update(plan[None]))
            observation.memory[row][ENSEMBLER] = ensembler
        return self._restored(torch.cat(actions))[:, None].float().cpu()

    def _reset(self) -> None:
        for part in (self._network, self._before, self._after):
            part.reset()

    def _next_action(self, batch: dict[str, Any]) -> Tensor:
        return self._restored(self._network.select_action(dict(batch)))

    def _restored(self, output: Any) -> Tensor:
        """[B, D] from the checkpoint's postprocessor."""
        from lerobot.processor import policy_output_to_transition, transition_to_policy_action

        action = transition_to_policy_action(policy_output_to_transition(output))
        restored: Tensor = self._after(action)
        return restored

    def _batch(
        self, observation: Observation[Any], rows: Tensor, instructions: Sequence[str]
    ) -> dict[str, Any]:
        """Passes those rows through the checkpoint's preprocessor."""
        checkpoint, chosen = self._checkpoint, rows.tolist()
        frames = torch.as_tensor(observation.frames[chosen], device=self._device)
        batch: dict[str, Any] = {"task": [instructions[row] for row in chosen]}
        for view, key in enumerate(checkpoint.camera_keys):
            batch[key] = self._picture(frames[:, view], view)
        if self.spec.state:
            assert observation.state is not None
            state = torch.as_tensor(observation.state[chosen])
            batch[checkpoint.state_key] = state.to(self._device, torch.float32)
        return dict(self._before(batch))

    def _picture(self, frames: Tensor, view: int) -> Tensor:
        """[B, 3, H, W] from 0 to 1, as the camera gave it before it was fitted into our frame."""
        box, sizes = self.spec.picture_of(self.spec.cameras[view]), self._checkpoint.picture_sizes
        picture = (frames[:, *box].permute(0, 3, 1, 2) / 255).contiguous()
        if sizes and picture.shape[2:] != sizes[view]:
            return functional.interpolate(picture, sizes[view], mode="bilinear", antialias=True)
        return picture


def seeds_from(noise: Noise, rows: np.ndarray) -> Tensor:
    """[B] LeRobot draws from PyTorch's generator, which is seeded with the bits of one draw."""
    return noise.normal(rows, 1)[:, 0].cpu().view(torch.int32).long() % 2**32
