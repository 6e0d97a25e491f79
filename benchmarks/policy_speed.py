"""`bench train` for OpenVLA-OFT, and then the kernels in which its acting and update spend time.

python benchmarks/policy_speed.py
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from oneiro.algorithms.grpo.update import Grpo
from oneiro.backend.device import pick_device, synchronize
from oneiro.cli.bench_train import summarise
from oneiro.core.monitor import SILENT
from oneiro.policies.openvla.policy import OpenVla
from oneiro.training.ranks import Ranks
from oneiro.workflows.bench.settings import TrainBenchSettings
from oneiro.workflows.bench.train import bench_train

SHOWN = 16


def show_profile(name: str, work: Callable[[], Any], device: torch.device) -> None:
    """Time that no kernel accounts for is time in which the GPU waited for the host."""
    work()
    synchronize(device)
    began = time.perf_counter()
    work()
    synchronize(device)
    print(f"\n{name}: {1000 * (time.perf_counter() - began):.0f} ms", flush=True)
    on_gpu = device.type == "cuda"
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as run:
        work()
        synchronize(device)
    kernels = [
        ((event.self_device_time_total if on_gpu else event.self_cpu_time_total) / 1000, event)
        for event in run.key_averages()
        if not on_gpu or event.device_type == DeviceType.CUDA
    ]
    calls = sum(event.count for _, event in kernels)
    print(f"{sum(spent for spent, _ in kernels):8.1f} ms {calls:6} x all kernels")
    for spent, event in sorted(kernels, key=lambda pair: -pair[0])[:SHOWN]:
        print(f"{spent:8.1f} ms {event.count:6} x {event.key[:140]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--size", default="released")
    parser.add_argument("--path", default="fast", help="The world model's path.")
    parser.add_argument("--episodes", type=int, default=64)
    parser.add_argument("--plain", action="store_true", help="Leave the tuned path out.")
    args = parser.parse_args()
    bench = TrainBenchSettings(size=args.size, path=args.path, episodes=args.episodes)
    device = pick_device()
    with patch.object(OpenVla, "is_tuned", not args.plain):
        with patch.object(Grpo, "update", autospec=True, side_effect=Grpo.update) as update:
            print(summarise(bench_train(bench, Ranks(device), SILENT)), flush=True)
        grpo, experience = update.call_args.args[:2]

        # The last chunks of the episodes, among which no observation repeats.
        last = slice(-args.episodes, None)
        trace = {name: values[last] for name, values in experience.trace.items()}
        chunks = replace(
            experience,
            trace=trace,
            episode_of=experience.episode_of[last],
            order=experience.order[last],
        )
        grpo.settings = replace(grpo.settings, minibatches=1)
        for name, work in (
            ("Acting on", torch.no_grad()(lambda: grpo.policy.log_prob(trace))),
            ("Updating with", lambda: grpo.update(chunks, 1, seed=0)),
        ):
            show_profile(f"{name} {args.episodes} distinct chunks", work, device)


if __name__ == "__main__":
    main()
