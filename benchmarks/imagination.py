"""Imagined frames/s of the starter world, step by step from the plain path to the tuned one.

python benchmarks/imagination.py --rows 128
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import tyro

from oneiro.backend.device import describe_device, pick_device, synchronize
from oneiro.backend.graphs import capture
from oneiro.backend.inputs import text_features
from oneiro.episodes.starts import Starts
from oneiro.workflows.demo import STARTER
from oneiro.world.config import CHUNK, STARTS_FOLDER, WINDOW_FRAMES
from oneiro.world.imagination import Imagination
from oneiro.world.model import World, load_world


def median_seconds(work: Callable[[], object], device: torch.device, repeats: int = 15) -> float:
    times = []
    for _ in range(2 + repeats):
        began = time.perf_counter()
        work()
        synchronize(device)
        times.append(time.perf_counter() - began)
    return statistics.median(times[2:])


def profile(world: World, frames: torch.Tensor) -> dict[str, float]:
    """Seconds for each part of one chunk, at the world's precision."""
    clean, size = world.encode(frames), world.config.spec.action.size
    actions = torch.rand(len(clean), WINDOW_FRAMES, size, device=world.device) - 0.5
    generate = partial(world.generate, clean, actions, torch.randn_like(clean))
    window = generate()
    text = text_features(world.config.instructions[:1] * len(clean), world.device).to(world.dtype)
    parts = {
        "dynamics": generate,
        "decoding the policy's frame": partial(world.decode, window, 1),
        "success head": partial(world.head, window[:, :, 1:], text),
    }
    on_gpu = world.device.type == "cuda"
    return {
        name: median_seconds(capture(work) if on_gpu else work, world.device)
        for name, work in parts.items()
    }


@torch.no_grad()
def main(world: Path = STARTER / "world", rows: int = 128, device: str = "auto") -> None:
    """Each line times one chunk of 8 frames for every row."""
    chosen = pick_device(device)
    print(f"{describe_device(chosen)}, PyTorch {torch.__version__}, {rows} rows, trained weights")
    for name, tuned, batch, decoded in (
        ("plain, one row at a time", False, 1, CHUNK),
        ("batched", False, rows, CHUNK),
        ("only the policy's frame decoded", False, rows, 1),
        ("tuned", True, rows, 1),
    ):
        imagination = Imagination(load_world(world, chosen), tuned)
        spec = imagination.world.config.spec
        starts = Starts(world / STARTS_FOLDER, spec.cameras).draw(batch, 0, seed=0)
        imagination.begin(starts, 1, seed=0)
        actions = torch.rand(batch, CHUNK, spec.action.size, device=chosen) - 0.5
        seconds = median_seconds(partial(imagination.advance, actions, decoded), chosen)
        print(f"{name:<34}{batch * CHUNK / seconds:>10,.0f} imagined frames/s")
    parts = profile(imagination.world, torch.as_tensor(starts.frames, device=chosen))
    for name, seconds in parts.items():
        print(f"  {name:<32}{seconds / sum(parts.values()):>10.0%} ({1000 * seconds:.2f} ms)")


if __name__ == "__main__":
    tyro.cli(main)
