"""Playing actions in a world model. Its state stays on the device."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from oneiro.backend.device import fast_dtype, sent_to
from oneiro.backend.graphs import GraphedBatches
from oneiro.backend.noise import Place
from oneiro.backend.passes import InPasses, RowWise
from oneiro.core.errors import OneiroError
from oneiro.core.spec import MEMORY_FRAMES
from oneiro.data.starts import StartBatch
from oneiro.world_model.video.config import (
    CHUNK,
    CLEAN_LATENTS,
    FRAMES_PER_LATENT,
    NEW_LATENTS,
    WorldConfig,
)
from oneiro.world_model.video.model import World
from oneiro.world_model.video.paths import CarriedPath, choose_path
from oneiro.world_model.video.tuned.dit import TunedDiT

# Pixels of a frame, over all rows of one pass. With more, a CPU's activations leave its cache,
# and a GPU gets no faster.
CPU_PASS_PIXELS, GPU_PASS_PIXELS = 2**17, 2**22
HEAVY_DYNAMICS = 10**11  # Weights times tokens.

Watcher = Callable[[str, Callable[[], Any]], Any]
"""Gets each phase of a chunk by name, runs it, and returns its result."""


class Imagined(NamedTuple):
    """What a chunk of K actions led to."""

    success: Tensor
    """[B, K] probabilities"""
    frames: Tensor
    """[B, frames, V, H, W, 3] the last ones"""
    costs: Tensor
    """[B, K, channels] probabilities of a violation; 0 in a channel that the task masks"""
    state: Tensor
    """[B, S] after the last action; S is 0 without a state reader"""


class _Rows(NamedTuple):
    """What the live rows carry from chunk to chunk."""

    anchor: Tensor
    memory: Tensor
    history: Tensor  # [B, 5, D]
    tasks: Tensor
    cost_tasks: Tensor
    counted: Tensor  # [B, 1, channels]
    state_offset: Tensor  # [B, S] the robot's true state at first, less what the frames showed


def steps_per_call(policy_chunk: int, policy: object, world: WorldConfig | None = None) -> int:
    """How many of a policy's actions a world model runs before the policy looks again."""
    stride = world.spec.frame_stride if world else 1
    most, block = (world and world.robot_chunk) or CHUNK * stride, FRAMES_PER_LATENT * stride
    steps = min(policy_chunk, most) // block * block
    if not steps:
        raise OneiroError(
            f"{policy} gives {policy_chunk} actions in a call, and a world needs at least "
            f"{block}. Fit it with a larger --size.chunk, or raise --vla.chunk."
        )
    return steps


def require_reference_world(config: WorldConfig, world: object) -> None:
    if config.codec.kind != "wan":
        raise OneiroError(
            f"--reference repeats what WoVR does with the Wan VAE, and {world} has the "
            f"{config.codec.kind} codec. Leave it out."
        )


class Imagination:
    """`tuned` computes in bf16 on a GPU and saves work. `reference` is a bundle's way.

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
        self.rows = np.zeros(0, int)
        rearranged = tuned and not reference
        self._dynamics = TunedDiT(world.dynamics, fp8) if rearranged else None
        reads_frames = world.reward_model.reads_frames or world.config.state_regressor
        # A chunk that nobody looks at is not drawn, unless the next one or a model reads it.
        self._fewest_frames = int(reads_frames or not isinstance(self.path, CarriedPath))
        on_gpu = world.device.type == "cuda"
        self._graphed = graphs and rearranged and on_gpu
        pixels = GPU_PASS_PIXELS if on_gpu else CPU_PASS_PIXELS
        self._rows_per_pass = max(1, pixels // world.config.spec.pixels)

    @torch.no_grad()
    def begin(
        self, starts: StartBatch, group_size: int, seed: int, place: Place | None = None
    ) -> None:
        each, state = self._start(starts, self.path.begin)
        self._live = _Rows(*(values.repeat_interleave(group_size, dim=0) for values in each))
        self.first_state = state.repeat_interleave(group_size, dim=0)
        self.rows = np.arange(len(starts) * group_size)
        self._noise = self.path.noise(seed, place or Place(0, len(self.rows)))

    @torch.no_grad()
    def restart(self, rows: np.ndarray, starts: StartBatch) -> Tensor:
        """Begin these rows again, in a batch without groups from which no row was dropped.

        Returns their [len(rows), S] first state.
        """
        new, state = self._start(starts, partial(self.path.restart, rows.tolist()))
        self._live = _Rows(*map(partial(_with_rows, rows), self._live, new))
        return state

    def _start(
        self, starts: StartBatch, encode: Callable[[Tensor], tuple[Tensor, Tensor]]
    ) -> tuple[_Rows, Tensor]:
        """One row for each initial state, and its [N, S] state."""
        world, device = self.world, self.world.device
        rest = np.tile(world.config.spec.action.rest, (len(starts), 1, 1))
        history = np.concatenate([rest, starts.actions], axis=1).astype(np.float32)
        frames = torch.as_tensor(starts.frames, device=device)
        counted = torch.as_tensor(world.config.counted_channels(starts.tasks), device=device)
        tasks = world.reward_model.tasks(starts.instructions, device)
        anchor, memory = encode(frames)
        read = self._first_reading(anchor, memory, frames)
        known = starts.states is not None and starts.states.shape == read.shape
        state = torch.as_tensor(starts.states, device=device).float() if known else read
        state = torch.where(state.isnan(), read, state)
        each = _Rows(
            anchor=anchor,
            memory=memory,
            history=torch.as_tensor(history, device=device),
            tasks=tasks,
            cost_tasks=world.cost_model.tasks(starts, device) if world.cost_model else tasks,
            counted=counted[:, None],
            state_offset=state - read,
        )
        return each, state

    @torch.no_grad()
    def advance(self, actions: Tensor, frames: int, watch: Watcher | None = None) -> Imagined:
        """Run [B, K, D] actions, one for each frame, and draw their last `frames`.

        K is a multiple of 4. A chunk that is watched runs without graphs.
        """
        steps = actions.shape[1]
        if not steps or steps % FRAMES_PER_LATENT:
            raise ValueError(f"a world runs a multiple of {FRAMES_PER_LATENT} actions, not {steps}")
        if steps <= CHUNK:
            return self._advance_chunk(actions, frames, watch)
        parts, left = [], steps
        for chunk in actions.split(CHUNK, dim=1):
            left -= chunk.shape[1]
            shown = min(max(frames - left, self._fewest_frames), chunk.shape[1])
            parts.append(self._advance_chunk(chunk, shown, watch))
        success, pictures, costs, states = zip(*parts, strict=True)
        last = torch.cat(pictures, dim=1)[:, -frames:]
        return Imagined(torch.cat(success, dim=1), last, torch.cat(costs, dim=1), states[-1])

    def _advance_chunk(self, actions: Tensor, frames: int, watch: Watcher | None) -> Imagined:
        steps = actions.shape[1]
        # What lies beyond a short chunk is imagined too, and thrown away.
        padded = F.pad(actions, (0, 0, 0, CHUNK - steps), mode="replicate")
        live = self._live
        window = torch.cat([live.history, padded], dim=1)
        channels, *cells = self.world.config.latent_shape
        noise = self._noise.normal(self.rows, channels, NEW_LATENTS, *cells)
        inputs = live.anchor, live.memory, window, noise, live.tasks, live.cost_tasks
        memory, success, pictures, costs, state = self._passes(steps, frames, watch)(*inputs)
        history = torch.cat([live.history[:, :1], actions[:, -MEMORY_FRAMES:]], dim=1)
        self._live = live._replace(memory=memory, history=history)
        return Imagined(success, pictures, costs * live.counted, state + live.state_offset)

    def keep(self, positions: np.ndarray) -> None:
        """Drop all other rows. They cost nothing from here on."""
        on_host, sent = torch.as_tensor(positions), sent_to(self.world.device, positions)
        # A path may keep its anchors on the host.
        self._live = _Rows(*(values[on_host if values.is_cpu else sent] for values in self._live))
        self.rows = self.rows[positions]

    def _first_reading(self, anchor: Tensor, memory: Tensor, frames: Tensor) -> Tensor:
        """[N, S] the state that the initial states' own [N, 5, V, H, W, 3] frames show."""
        if (reader := self.world.state_reader) is None:
            return torch.zeros(len(frames), 0, device=frames.device)

        def read(anchor: Tensor, memory: Tensor, latest: Tensor) -> tuple[Tensor, ...]:
            if self.world.config.state_regressor:
                return (reader(latest),)
            clean = self.path.encode(self.path.locate(anchor), memory)
            return (self.world.read_state(clean[:, :, -1], latest),)

        return InPasses(read, self._rows_per_pass)(anchor, memory, frames[:, -1])[0]

    def _passes(self, steps: int, frames: int, watch: Watcher | None) -> RowWise:
        """What runs a chunk. Unless it is watched, it is kept with its graphs and pass size."""
        if not watch and (steps, frames) in self._kernels:
            return self._kernels[steps, frames]
        kernel: RowWise = partial(self._chunk, steps, frames, watch or _unwatched)
        if self._graphed and not watch:
            kernel = GraphedBatches(kernel, _is_heavy(self.world))
        passes = InPasses(
            lambda anchor, *rest: kernel(self.path.locate(anchor), *rest), self._rows_per_pass
        )
        return passes if watch else self._kernels.setdefault((steps, frames), passes)

    def _chunk(
        self, steps: int, frames: int, watch: Watcher, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        anchor, memory, actions, noise, tasks, cost_tasks = inputs
        world, path = self.world, self.path
        needed = steps if world.reward_model.reads_frames else frames
        clean = watch("encode", lambda: path.encode(anchor, memory))
        whole = watch("dynamics", lambda: world.generate(clean, actions, noise, self._dynamics))
        window = whole[:, :, : CLEAN_LATENTS + steps // FRAMES_PER_LATENT]
        memory, pictures = watch("decode", lambda: path.decode(anchor, window, needed))

        def score() -> tuple[Tensor, Tensor, Tensor]:
            return (
                world.success(window, pictures[:, -steps:], tasks),
                world.costs(whole, actions[:, -CHUNK:], cost_tasks)[:, :steps],
                world.read_state(window[:, :, -1], pictures[:, -1] if needed else pictures),
            )

        success, costs, state = watch("judge", score)
        return memory, success, pictures[:, -frames:], costs, state


def _with_rows(rows: np.ndarray, batch: Tensor, new: Tensor) -> Tensor:
    """A copy of the batch in which these rows are replaced."""
    return batch.index_copy(0, sent_to(batch.device, rows), new.to(batch.dtype))


def _unwatched(_phase: str, work: Callable[[], Any]) -> Any:
    return work()


def _is_heavy(world: World) -> bool:
    weights = sum(parameter.numel() for parameter in world.dynamics.parameters())
    return weights * math.prod(world.dynamics.grid) > HEAVY_DYNAMICS
