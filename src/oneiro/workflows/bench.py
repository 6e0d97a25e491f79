"""`bench world`: how fast each way of imagining runs, and where its time goes."""

from __future__ import annotations

import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from oneiro.backend.device import describe_device, fast_dtype, synchronize
from oneiro.backend.passes import InPasses
from oneiro.core.hub import local_folder
from oneiro.core.monitor import Monitor
from oneiro.core.spec import MEMORY_FRAMES
from oneiro.episodes.starts import StartBatch
from oneiro.fitting.distill import student_config
from oneiro.fitting.settings import DistillSettings
from oneiro.workflows.bench_settings import BenchSettings, sized_config
from oneiro.world.config import CHUNK, NEW_LATENTS, WINDOW_FRAMES, WorldConfig
from oneiro.world.imagination import Imagination
from oneiro.world.loading import load_world, read_world_config
from oneiro.world.model import World

T = TypeVar("T")


def bench_world(settings: BenchSettings, device: torch.device, monitor: Monitor) -> dict[str, Any]:
    folder, dtype = settings.world and local_folder(settings.world), fast_dtype(device)
    config = read_world_config(folder) if folder else sized_config(settings.size)
    own = partial(load_world, folder, device, dtype) if folder else partial(_random, config, device)
    builders = {"plain": own, "exact": own}
    if config.codec.kind == "wan":
        builders["fast"] = partial(_random, student_config(config, DistillSettings()), device)
    limit, paths = _matrix_rate(device, dtype), {}
    for name in [name for name in builders if name == "plain" or name in settings.paths]:
        monitor.info(f"Timing the {name} path.")
        trained = bool(folder) and name != "fast"
        found = _Trial(settings, device).run(Imagination(builders[name](), tuned=name != "plain"))
        share = found["flop_per_frame"] * found["frames_per_second"] / limit
        paths[name] = found | {
            "share_of_limit": share,
            "weights": "trained" if trained else "random",
        }
        gc.collect()  # An imagination and its kernels refer to each other.
    return {
        "device": describe_device(device),
        "torch": str(torch.__version__),
        "precision": str(dtype).removeprefix("torch."),
        "rows": settings.rows,
        "matrix_flop_per_second": limit,
        "paths": paths,
    }


def _random(config: WorldConfig, device: torch.device) -> World:
    torch.manual_seed(0)
    with device:
        return World.untrained(config).cast(fast_dtype(device))


def _timed(work: Callable[[], T], device: torch.device) -> tuple[float, T]:
    synchronize(device)
    began = time.perf_counter()
    result = work()
    synchronize(device)
    return time.perf_counter() - began, result


def _matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """The hardware limit: FLOP/s of one large matrix product."""
    side = 8192 if device.type == "cuda" else 1024
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    return 2 * side**3 / min(_timed(lambda: matrix @ matrix, device)[0] for _ in range(8))


@dataclass(frozen=True)
class _Trial:
    """A step gives every row 8 success scores and the policy's frame, and counts as 8 frames."""

    settings: BenchSettings
    device: torch.device

    @torch.no_grad()
    def run(self, imagination: Imagination) -> dict[str, Any]:
        settings, device, config = self.settings, self.device, imagination.world.config
        on_gpu = device.type == "cuda"
        if on_gpu:
            torch.cuda.empty_cache()  # Random weights were made in fp32.
            torch.cuda.reset_peak_memory_stats(device)
        actions = torch.rand(settings.rows, CHUNK, config.spec.action.size, device=device) - 0.5
        step = partial(imagination.advance, actions, 1)
        imagination.begin(self._starts(config), settings.group_size, seed=0)
        warm_up = _timed(step, device)[0]
        seconds = statistics.median(_timed(step, device)[0] for _ in range(settings.repeats))
        peak = torch.cuda.max_memory_reserved(device) if on_gpu else None
        phases, flop = self._profile(imagination)
        return {
            "frames_per_second": settings.rows * CHUNK / seconds,
            "seconds_per_step": seconds,
            "phase_seconds": phases,
            "warm_up_seconds": warm_up,
            "peak_gpu_bytes": peak,
            "flop_per_frame": flop / (settings.rows * CHUNK),
        }

    def _starts(self, config: WorldConfig) -> StartBatch:
        spec, groups = config.spec, self.settings.rows // self.settings.group_size
        shape = (groups, 1 + MEMORY_FRAMES, len(spec.cameras), spec.height, spec.width, 3)
        return StartBatch(
            np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8),
            np.zeros((groups, MEMORY_FRAMES, spec.action.size), np.float32),
            np.zeros(groups, int),
            (next(iter(config.instructions), ""),) * groups,
        )

    def _profile(self, imagination: Imagination) -> tuple[dict[str, float], int]:
        """One step's seconds for each phase, and its FLOP. Phases are timed without graphs."""
        world, path, device = imagination.world, imagination.path, self.device
        starts, rows = self._starts(world.config), self.settings.rows
        channels, *cells = world.config.latent_shape
        state = (
            world.head.tasks(starts.instructions, device),
            *path.begin(torch.as_tensor(starts.frames, device=device)),
        )
        inputs = (
            *(values.repeat_interleave(self.settings.group_size, dim=0) for values in state),
            torch.zeros(rows, WINDOW_FRAMES, world.config.spec.action.size, device=device),
            torch.randn(rows, channels, NEW_LATENTS, *cells, device=device),
        )
        seconds: dict[str, float] = {}

        def phase(name: str, work: Callable[[], T]) -> T:
            spent, result = _timed(work, device)
            seconds[name] = seconds.get(name, 0) + spent
            return result

        def chunk(*parts: torch.Tensor) -> tuple[torch.Tensor]:
            tasks, anchor, memory, actions, noise = parts
            needed = 1 if world.config.judge == "latents" else CHUNK
            clean = phase("encode", lambda: path.encode(anchor, memory))
            window = phase("dynamics", lambda: world.generate(clean, actions, noise))
            frames = phase("decode", lambda: path.decode(anchor, window, needed))[1]
            return (phase("judge", lambda: world.judge(window, frames[:, -CHUNK:], tasks)),)

        step = partial(InPasses(chunk, imagination.rows_in_a_pass()), *inputs)
        step()  # The anchors' work is done once for a whole episode, and is not counted.
        with FlopCounterMode(display=False) as counter:
            step()
        seconds.clear()
        step()
        return seconds, counter.get_total_flops()
