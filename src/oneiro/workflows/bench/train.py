"""`bench train`: one whole iteration with random weights, timed phase by phase."""

from __future__ import annotations

import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from oneiro.algorithms.fitting.distill import student_config
from oneiro.algorithms.fitting.settings import DistillSettings
from oneiro.algorithms.grpo.forecast import plan_memory, trains_whole
from oneiro.algorithms.grpo.settings import TrainSettings
from oneiro.algorithms.grpo.worker import Worker
from oneiro.backend.device import card_bytes, describe_device, fast_dtype, synchronize
from oneiro.config.recipes import architecture_defaults
from oneiro.core.monitor import Monitor
from oneiro.core.records import from_plain, to_plain
from oneiro.data.starts import StartBatch
from oneiro.policies.base import NewPolicy, PolicyCheckpoint
from oneiro.policies.config import VlaSize
from oneiro.policies.loading import create_policy
from oneiro.training.ranks import Ranks
from oneiro.workflows.bench.inputs import random_starts, random_world
from oneiro.workflows.bench.settings import INSTRUCTIONS, TrainBenchSettings, sized_config
from oneiro.world_model.video.config import CHUNK, WorldConfig
from oneiro.world_model.video.env import ImaginedEnv
from oneiro.world_model.video.imagination import Imagination

GROUP_SIZE = 8


class _Endless(ImaginedEnv):
    """Every episode runs to the limit, whatever the random reward model says."""

    def _score(self, recent: Tensor, in_time: Tensor) -> tuple[Tensor, Tensor]:
        return torch.zeros_like(in_time), torch.zeros_like(in_time).float()


def bench_train(bench: TrainBenchSettings, ranks: Ranks, monitor: Monitor) -> dict[str, Any]:
    device, groups = ranks.device, bench.episodes // GROUP_SIZE
    settings = from_plain(TrainSettings, architecture_defaults(bench.policy, "train"), bench.policy)
    grpo = replace(settings.grpo, groups=groups, group_size=GROUP_SIZE)
    settings = replace(settings, grpo=grpo, adapter_rank=bench.adapter_rank, memory=bench.memory)
    config = sized_config(bench.size, bench.bundle)
    config = student_config(config, DistillSettings()) if bench.path == "fast" else config
    with tempfile.TemporaryDirectory() as folder:
        files = _random_checkpoint(Path(folder), bench, config)
        memory = plan_memory(files.footprint, config, settings, card_bytes(device), ranks.count)
        world = random_world(config, device, fast_dtype(device))
        env = _Endless(
            Imagination(world, graphs=memory.offload == "never"),
            settings.success.over(config.success),
        )
        torch.manual_seed(0)
        whole = trains_whole(files.footprint, settings)
        worker = Worker(env, lambda: files.random_policy(device, whole), settings, memory, ranks)
    starts = random_starts(config, groups)

    def take(chosen: np.ndarray) -> StartBatch:
        texts = tuple(INSTRUCTIONS[number % len(INSTRUCTIONS)] for number in chosen)
        return StartBatch(
            starts.frames[chosen], starts.actions[chosen], starts.steps[chosen], texts
        )

    def iterate(steps: int) -> tuple[dict[str, float], dict[str, float]]:
        env.max_steps = worker.max_steps = steps
        began = time.perf_counter()
        experience = worker.roll_out(take, np.arange(groups), CHUNK, seed=steps)
        experience.rewards[::2, -1, -1] = 1
        rolled_out = time.perf_counter()
        learned = worker.grpo.update(experience, 1, seed=0)
        synchronize(device)
        policy, update = rolled_out - began - worker.world_seconds, time.perf_counter() - rolled_out
        return {"world": worker.world_seconds, "policy": policy, "update": update}, learned

    if on_gpu := device.type == "cuda":
        torch.cuda.empty_cache()  # Random weights were made in fp32.
        torch.cuda.reset_peak_memory_stats(device)
    monitor.info("Warming up with one chunk.")
    warm_up = sum(iterate(CHUNK)[0].values())
    monitor.info(f"Timing {bench.episodes} episodes of {bench.steps} steps.")
    phases, learned = iterate(bench.steps)
    return to_plain(bench) | {
        "device": describe_device(device),
        "torch": str(torch.__version__),
        "cameras": len(config.spec.cameras),
        "ranks": ranks.count,
        "weights": "random",
        "rewards": "forced: every other episode succeeds, so that every group is trained on",
        "frames_per_second": learned["useful_chunks"] * CHUNK / sum(phases.values()),
        "phase_seconds": phases,
        "warm_up_seconds": warm_up,
        "peak_gpu_bytes": torch.cuda.max_memory_reserved(device) if on_gpu else None,
        "memory": to_plain(replace(memory, micro_batch=worker.grpo.micro_batch)),
        "trained_weights": sum(weight.numel() for weight in worker.grpo.parameters),
        "ratio_drift": learned["ratio_drift"],
    }


def _random_checkpoint(
    folder: Path, bench: TrainBenchSettings, world: WorldConfig
) -> PolicyCheckpoint:
    size = None if bench.size == "released" else VlaSize()
    actions = np.random.default_rng(0).uniform(-1, 1, (100, world.spec.action.size))
    new = NewPolicy(world.spec, INSTRUCTIONS, {"actions": actions}, vla_size=size)
    return create_policy(folder, bench.policy, new)
