"""`oneiro bench train`"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from oneiro.api.calls import on_every_rank
from oneiro.api.options import OnDevice, settings_in
from oneiro.workflows.bench.settings import TrainBenchSettings


@dataclass(frozen=True, kw_only=True)
class Args(OnDevice, TrainBenchSettings):
    pass


ESSENTIAL = "policy", "size", "bundle", "path", "episodes", "steps", "device"


def run(args: Args) -> dict[str, Any]:
    from oneiro.workflows.bench.train import bench_train

    with on_every_rank(args.device) as (ranks, monitor):
        return bench_train(settings_in(args, TrainBenchSettings), ranks, monitor)


def summarise(result: dict[str, Any]) -> str:
    phases = ", ".join(f"{name} {spent:.2f}" for name, spent in result["phase_seconds"].items())
    peak = f", peak {size / 2**30:.1f} GiB" if (size := result["peak_gpu_bytes"]) else ""
    lines = (
        "{ranks} x {device}, PyTorch {torch}: {policy} and the {path} path, at the size `{size}`, "
        "with {cameras} view(s).",
        "{frames_per_second:,.1f} imagined frames/s with random weights, over a whole iteration of "
        "{episodes} episodes of {steps} steps.",
        "  Seconds: {phases}. Warm-up {warm_up_seconds:.1f} s{peak}.",
        "  Micro-batch {memory[micro_batch]}, offload {memory[offload]}, recompute "
        "{memory[recompute]}, {trained_weights:,} trained weights, ratio drift {ratio_drift:.1e}.",
        "  Rewards were {rewards}.",
    )
    return "\n".join(lines).format_map(result | {"phases": phases, "peak": peak})
