"""Playing actions in a world. Its state stays on the device."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from oneiro.backend.device import fast_dtype, sent_to
from oneiro.backend.graphs import GraphedBatches
from oneiro.backend.noise import Place, RowNoise
from oneiro.backend.passes import InPasses, RowWise
from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Noise
from oneiro.core.spec import MEMORY_FRAMES
from oneiro.episodes.starts import StartBatch
from oneiro.world.config import CHUNK, CLEAN_LATENTS, FRAMES_PER_LATENT, NEW_LATENTS, WorldConfig
from oneiro.world.model import World
from oneiro.world.paths import choose_path
from oneiro.world.quirks import FixedNoise
from oneiro.world.tuned.dit import TunedDiT

# Pixels of a frame, over all rows of one pass. With more, a CPU's activations leave its cache,
# and a GPU gets no faster.
CPU_PASS_PIXELS, GPU_PASS_PIXELS = 2**17, 2**22
HEAVY_DYNAMICS = 10**11  # Weights times tokens.

Watcher = Callable[[str, Callable[[], Any]], Any]
"""Gets each phase of a chunk by name, runs it, and returns its result."""


def steps_per_call(policy_chunk: int, policy: object) -> int:
    """How many of a policy's actions a world runs before the policy looks again."""
    steps = min(policy_chunk, CHUNK) // FRAMES_PER_LATENT * FRAMES_PER_LATENT
    if not steps:
        raise OneiroError(
            f"{policy} gives {policy_chunk} actions in a call, and a world needs at least "
            f"{FRAMES_PER_LATENT}. Fit it with a larger --size.chunk, or raise --vla.chunk."
        )
    return steps


def require_reference_world(config: WorldConfig, world: object) -> None:
    if config.codec.kind != "wan":
        raise OneiroError(
            f"--reference repeats what WoVR does with the Wan VAE, and {world} has the "
            f"{config.codec.kind} codec. Leave it out."
        )


class Imagination:
    """`tuned` computes in bf16 on a GPU and saves what work it can. `reference` is WoVR's way.

    `fp8` rounds the dynamics' large matrix products further, and so changes the results.
    """

    def __init__(
        self,
        world: World,
        tuned: bool = True,
        reference: bool = False,
        fp8: bool = False,
        graphs: bool = True,
    ) -> None:
        self.world = world.cast(fast_dtype(world.device)) if tuned else world
        self._kernels: dict[tuple[int, int], RowWise] = {}
        self.path = choose_path(world, tuned, reference, self._kernels.clear)
        self.rows, self.reference = np.zeros(0, int), reference
        rearranged = tuned and not reference
        self._dynamics = TunedDiT(world.dynamics, fp8) if rearranged else None
        self._graphed = graphs and rearranged and world.device.type == "cuda"

    @torch.no_grad()
    def begin(
        self, starts: StartBatch, group_size: int, seed: int, place: Place | None = None
    ) -> None:
        world, device = self.world, self.world.device
        rest = np.tile(world.config.spec.action.rest, (len(starts), 1, 1))
        history = np.concatenate([rest, starts.actions], axis=1).astype(np.float32)
        self._tasks, self._history, self._anchor, self._memory = (
            values.repeat_interleave(group_size, dim=0)
            for values in (
                world.head.tasks(starts.instructions, device),
                torch.as_tensor(history, device=device),  # [B, 5, D]
                *self.path.begin(torch.as_tensor(starts.frames, device=device)),
            )
        )
        self.rows = np.arange(len(starts) * group_size)
        place = place or Place(0, len(self.rows))
        self._noise: Noise = (
            FixedNoise(place.total, world.config.latent_shape, device, place.first)
            if self.reference
            else RowNoise(seed, place.total, device, place.first)
        )

    @torch.no_grad()
    def advance(
        self, actions: Tensor, frames: int, watch: Watcher | None = None
    ) -> tuple[Tensor, Tensor]:
        """Run [B, K, D] actions, where K is 4 or 8.

        Returns [B, K] success probabilities, and the last `frames` as [B, frames, V, H, W, 3].
        A chunk that is watched runs without graphs.
        """
        steps = actions.shape[1]
        if steps not in range(FRAMES_PER_LATENT, CHUNK + 1, FRAMES_PER_LATENT):
            raise ValueError(f"a world runs {FRAMES_PER_LATENT} or {CHUNK} actions, not {steps}")
        # What lies beyond a short chunk is imagined too, and thrown away.
        padded = F.pad(actions, (0, 0, 0, CHUNK - steps), mode="replicate")
        window = torch.cat([self._history, padded], dim=1)
        channels, *cells = self.world.config.latent_shape
        noise = self._noise.normal(self.rows, channels, NEW_LATENTS, *cells)
        inputs = self._anchor, self._memory, window, noise, self._tasks
        self._memory, success, pictures = self._passes(steps, frames, watch)(*inputs)
        self._history = torch.cat([self._history[:, :1], actions[:, -MEMORY_FRAMES:]], dim=1)
        return success, pictures

    def keep(self, positions: np.ndarray) -> None:
        """Drop all other rows. They cost nothing from here on."""
        chosen = sent_to(self.world.device, positions)
        self._tasks, self._history, self._anchor, self._memory = (
            values[chosen] for values in (self._tasks, self._history, self._anchor, self._memory)
        )
        self.rows = self.rows[positions]

    def _passes(self, steps: int, frames: int, watch: Watcher | None) -> RowWise:
        if not watch and (steps, frames) in self._kernels:
            return self._kernels[steps, frames]
        kernel: RowWise = partial(self._chunk, steps, frames, watch or _unwatched)
        if self._graphed and not watch:
            kernel = GraphedBatches(kernel, _is_heavy(self.world))
        on_gpu = self.world.device.type == "cuda"
        rows = (GPU_PASS_PIXELS if on_gpu else CPU_PASS_PIXELS) // self.world.config.spec.pixels
        passes = InPasses(
            lambda anchor, *rest: kernel(self.path.locate(anchor), *rest), max(1, rows)
        )
        return passes if watch else self._kernels.setdefault((steps, frames), passes)

    def _chunk(
        self, steps: int, frames: int, watch: Watcher, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        anchor, memory, actions, noise, tasks = inputs
        world, path = self.world, self.path
        needed = frames if world.config.judge == "latents" else steps
        clean = watch("encode", lambda: path.encode(anchor, memory))
        whole = watch("dynamics", lambda: world.generate(clean, actions, noise, self._dynamics))
        window = whole[:, :, : CLEAN_LATENTS + steps // FRAMES_PER_LATENT]
        memory, pictures = watch("decode", lambda: path.decode(anchor, window, needed))
        success = watch("judge", lambda: world.judge(window, pictures[:, -steps:], tasks))
        return memory, success, pictures[:, -frames:]


def _unwatched(_phase: str, work: Callable[[], Any]) -> Any:
    return work()


def _is_heavy(world: World) -> bool:
    weights = sum(parameter.numel() for parameter in world.dynamics.parameters())
    return weights * math.prod(world.dynamics.grid) > HEAVY_DYNAMICS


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
