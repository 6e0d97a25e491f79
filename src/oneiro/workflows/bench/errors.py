"""`bench world --errors`: how far each path's rounding takes it from fp32."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from oneiro.workflows.bench.inputs import random_actions, random_starts
from oneiro.world_model.video.config import CLEAN_LATENTS
from oneiro.world_model.video.imagination import Imagination
from oneiro.world_model.video.model import World

GROUPS, GROUP_SIZE, CHUNKS = 2, 2, 2


def rounding_errors(world: World, fp8: bool) -> dict[str, dict[str, float]]:
    """For each path and result, the error's norm over that of the fp32 result about its mean.

    All paths get the same weights, already rounded: an error that they share would hide their own.
    """
    dtype = world.dtype
    # cuDNN would otherwise round fp32 to 10 bits.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        truth = _play(Imagination(world.cast(torch.float32), tuned=False))
    played = {"plain": _play(Imagination(world.cast(dtype), tuned=False))}
    played["exact"] = _play(Imagination(world))
    if fp8:
        played["exact with fp8"] = _play(Imagination(world, fp8=True))
    return {
        path: {name: _relative(results[name], expected) for name, expected in truth.items()}
        for path, results in played.items()
    }


def _play(imagination: Imagination) -> dict[str, Tensor]:
    """Chunks follow each other, so that errors feed back as they do in an episode."""
    kept: dict[str, list[Tensor]] = defaultdict(list)

    def watch(phase: str, work: Callable[[], Any]) -> Any:
        result = work()
        if phase == "encode":
            kept["encoded"].append(result)
        if phase == "dynamics":
            kept["generated"].append(result[:, :, CLEAN_LATENTS:])
        return result

    imagination.begin(random_starts(imagination.world.config, GROUPS), GROUP_SIZE, seed=0)
    actions = random_actions(imagination.world, CHUNKS * GROUPS * GROUP_SIZE)
    for chunk in actions.chunk(CHUNKS):
        imagined = imagination.advance(chunk, chunk.shape[1], watch)
        for name in ("frames", "success", "costs", "state"):
            if (result := getattr(imagined, name)).numel():
                kept[name].append(result)
    return {name: torch.cat(parts).double() for name, parts in kept.items()}


def _relative(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).norm() / (expected - expected.mean()).norm().clamp(min=1e-30))
