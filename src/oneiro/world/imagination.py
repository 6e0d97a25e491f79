"""Playing actions in a world. Latents are carried from chunk to chunk and stay on the device."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from oneiro.backend.device import fast_dtype
from oneiro.backend.graphs import GraphedBatches
from oneiro.backend.inputs import text_features
from oneiro.backend.noise import RowNoise
from oneiro.core.errors import OneiroError
from oneiro.core.spec import MEMORY_FRAMES
from oneiro.episodes.starts import StartBatch
from oneiro.world.config import CHUNK, CLEAN_LATENTS, FRAMES_PER_LATENT, NEW_LATENTS
from oneiro.world.model import World

# Latent cells in one pass on a CPU. With more, activations fall out of the cache.
CPU_PASS_CELLS = 2048


def steps_per_call(policy_chunk: int, policy: object) -> int:
    """How many of a policy's actions a world runs before the policy looks again."""
    steps = min(policy_chunk, CHUNK) // FRAMES_PER_LATENT * FRAMES_PER_LATENT
    if not steps:
        raise OneiroError(
            f"{policy} gives {policy_chunk} actions in a call, and a world needs at least "
            f"{FRAMES_PER_LATENT}. Fit it with a larger --size.chunk."
        )
    return steps


class Imagination:
    """`tuned` casts the world to bf16 and captures graphs on a GPU, and fits a CPU's cache."""

    def __init__(self, world: World, tuned: bool = True) -> None:
        self.world = world.cast(fast_dtype(world.device)) if tuned else world
        self.rows = np.zeros(0, int)
        self._tuned = tuned
        self._kernels: dict[tuple[int, int], Callable[..., tuple[Tensor, ...]]] = {}

    @torch.no_grad()
    def begin(self, starts: StartBatch, group_size: int, seed: int) -> None:
        device = self.world.device
        rest = np.tile(self.world.config.spec.action.rest, (len(starts), 1, 1))
        history = np.concatenate([rest, starts.actions], axis=1).astype(np.float32)
        self._clean, self._history, self._text = (
            values.repeat_interleave(group_size, dim=0)  # A group shares the work of encoding.
            for values in (
                self.world.encode(torch.as_tensor(starts.frames, device=device)),
                torch.as_tensor(history, device=device),  # [B, 5, D]
                text_features(starts.instructions, device).to(self.world.dtype),
            )
        )
        self.rows = np.arange(len(starts) * group_size)
        self._noise = RowNoise(seed, len(self.rows), device)

    @torch.no_grad()
    def advance(self, actions: Tensor, frames: int) -> tuple[Tensor, Tensor]:
        """Run [B, K, D] actions, where K is 4 or 8.

        Returns [B, K] success probabilities, and the last `frames` as [B, frames, V, H, W, 3].
        """
        steps = actions.shape[1]
        if steps not in range(FRAMES_PER_LATENT, CHUNK + 1, FRAMES_PER_LATENT):
            raise ValueError(f"a world runs {FRAMES_PER_LATENT} or {CHUNK} actions, not {steps}")
        # What lies beyond a short chunk is imagined too, and thrown away.
        padded = F.pad(actions, (0, 0, 0, CHUNK - steps), mode="replicate")
        window = torch.cat([self._history, padded], dim=1)
        channels, *cells = self.world.config.latent_shape
        noise = self._noise.normal(self.rows, channels, NEW_LATENTS, *cells)
        kernel = self._kernel(steps, frames)
        self._clean, success, pictures = kernel(self._clean, window, noise, self._text)
        self._history = torch.cat([self._history[:, :1], actions[:, -MEMORY_FRAMES:]], dim=1)
        return success, pictures

    def keep(self, positions: np.ndarray) -> None:
        """Drop all other rows. They cost nothing from here on."""
        chosen = torch.as_tensor(positions, device=self.world.device)
        self._clean, self._history = self._clean[chosen], self._history[chosen]
        self._text, self.rows = self._text[chosen], self.rows[positions]

    def _kernel(self, steps: int, frames: int) -> Callable[..., tuple[Tensor, ...]]:
        if (steps, frames) not in self._kernels:
            kernel: Callable[..., tuple[Tensor, ...]] = partial(self._chunk, steps, frames)
            if self._tuned and self.world.device.type == "cuda":
                kernel = GraphedBatches(kernel)
            elif self._tuned:
                _, rows, columns = self.world.config.latent_shape
                kernel = partial(_in_passes, kernel, max(1, CPU_PASS_CELLS // (rows * columns)))
            self._kernels[steps, frames] = kernel
        return self._kernels[steps, frames]

    def _chunk(
        self, steps: int, frames: int, clean: Tensor, actions: Tensor, noise: Tensor, text: Tensor
    ) -> tuple[Tensor, ...]:
        window = self.world.generate(clean, actions, noise)
        window = window[:, :, : CLEAN_LATENTS + steps // FRAMES_PER_LATENT]
        success = self.world.head(window[:, :, 1:], text).float().sigmoid()
        carried = torch.cat([window[:, :, :1], window[:, :, -1:]], dim=2)
        return carried, success, self.world.decode(window, frames)


def _in_passes(
    function: Callable[..., tuple[Tensor, ...]], rows: int, *inputs: Tensor
) -> tuple[Tensor, ...]:
    passes = -(-len(inputs[0]) // rows)
    parts = zip(*(tensor.tensor_split(passes) for tensor in inputs), strict=True)
    return tuple(torch.cat(out) for out in zip(*(function(*part) for part in parts), strict=True))


def imagine(
    imagination: Imagination, start: StartBatch, actions: np.ndarray, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Play all of [T, D] actions from one start, whatever happens.

    Returns the [T, V, H, W, 3] frame after each action, and [T] success probabilities.
    """
    world = imagination.world
    padded = world.config.spec.action.pad(actions, -(-len(actions) // CHUNK) * CHUNK)
    imagination.begin(start, 1, seed)
    chunks = torch.as_tensor(padded, device=world.device)[None].split(CHUNK, dim=1)
    results = [[part[0].cpu() for part in imagination.advance(chunk, CHUNK)] for chunk in chunks]
    success, frames = (torch.cat(parts)[: len(actions)] for parts in zip(*results, strict=True))
    return frames.numpy(), success.numpy()
