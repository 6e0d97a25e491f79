"""`bench world`: how fast each way of imagining runs, and where its time goes."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch.utils.flop_counter import FlopCounterMode

from oneiro.algorithms.fitting.distill import student_config
from oneiro.algorithms.fitting.settings import DistillSettings
from oneiro.backend.device import describe_device, fast_dtype, release_memory, synchronize
from oneiro.core.hub import local_folder
from oneiro.core.monitor import Monitor
from oneiro.workflows.bench.errors import rounding_errors
from oneiro.workflows.bench.inputs import random_actions, random_starts, random_world
from oneiro.workflows.bench.settings import BenchSettings, sized_config
from oneiro.world_model.video.config import CHUNK
from oneiro.world_model.video.imagination import Imagination
from oneiro.world_model.video.loading import load_world, read_world_config
from oneiro.world_model.video.model import World
from oneiro.world_model.video.tuned.linear import require_fp8

T = TypeVar("T")


def bench_world(settings: BenchSettings, device: torch.device, monitor: Monitor) -> dict[str, Any]:
    folder, dtype = settings.world and local_folder(settings.world), fast_dtype(device)
    config = read_world_config(folder) if folder else sized_config(settings.size, settings.bundle)
    if settings.fp8:
        require_fp8(config.dynamics, device)
    own = partial(load_world, folder, device) if folder else partial(random_world, config, device)
    builders = {"exact": own} if "exact" in settings.paths else {}
    if "fast" in settings.paths and config.codec.settings.causal:
        builders["fast"] = partial(random_world, student_config(config, DistillSettings()), device)
    # Last, so that it warms nothing up for the others.
    builders["plain"] = own

    paths = {}
    for name, build in builders.items():
        monitor.info(f"Timing the {name} path.")
        fp8 = settings.fp8 and name == "fast"
        timing = _time_path(build(dtype), settings, tuned=name != "plain", fp8=fp8)
        paths[name] = timing | {"weights": "trained" if folder and name != "fast" else "random"}
        release_memory()
    limit = _matrix_rate(device, dtype)
    for timing in paths.values():
        timing["share_of_limit"] = timing["flop_per_frame"] * timing["frames_per_second"] / limit
    result = {
        "device": describe_device(device),
        "torch": str(torch.__version__),
        "precision": str(dtype).removeprefix("torch."),
        "rows": settings.rows,
        "cameras": len(config.spec.cameras),
        "fp8": settings.fp8,
        "matrix_flop_per_second": limit,
        "paths": {"plain": paths.pop("plain")} | paths,
    }
    if settings.errors:
        monitor.info("Comparing with fp32.")
        result["errors"] = rounding_errors(own(dtype), settings.fp8)
    return result


@torch.no_grad()
def _time_path(world: World, settings: BenchSettings, tuned: bool, fp8: bool) -> dict[str, Any]:
    """A step gives every row 8 success scores and the policy's frame, and counts as 8 frames."""
    device, frames = world.device, settings.rows * CHUNK
    if on_gpu := device.type == "cuda":
        torch.cuda.empty_cache()  # Random weights were made in fp32.
        torch.cuda.reset_peak_memory_stats(device)
    actions = random_actions(world, settings.rows)
    starts = random_starts(world.config, settings.rows // settings.group_size)

    def warm_up() -> Imagination:
        imagination = Imagination(world, tuned, fp8=fp8)
        imagination.begin(starts, settings.group_size, seed=0)
        imagination.advance(actions, 1)
        return imagination

    warm_up_seconds, imagination = _timed(warm_up, device)
    step = partial(imagination.advance, actions, 1)
    seconds = statistics.median(_timed(step, device)[0] for _ in range(settings.repeats))
    peak = torch.cuda.max_memory_reserved(device) if on_gpu else None
    phases: dict[str, float] = defaultdict(float)

    def watch(phase: str, work: Callable[[], T]) -> T:
        spent, result = _timed(work, device)
        phases[phase] += spent
        return result

    formulas = {torch.ops.aten._addmm_activation: _product_flop}
    with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        step(watch)
    phases.clear()
    step(watch)
    return {
        "frames_per_second": frames / seconds,
        "seconds_per_step": seconds,
        "phase_seconds": dict(phases),
        "warm_up_seconds": warm_up_seconds,
        "peak_gpu_bytes": peak,
        "flop_per_frame": counter.get_total_flops() / frames,
    }


def _product_flop(_bias: torch.Size, left: torch.Size, right: torch.Size, **_: Any) -> int:
    return 2 * left.numel() * right[1]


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
