"""Random weights and inputs for `bench world`. Zeros would run faster than real data."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from oneiro.core.spec import MEMORY_FRAMES
from oneiro.data.starts import Cell, StartBatch
from oneiro.world_model.video.config import CHUNK, WorldConfig
from oneiro.world_model.video.model import World

CONSTANT_SPREAD, MODULATION_SPREAD = 0.1, 0.5


@torch.no_grad()
def random_world(config: WorldConfig, device: torch.device, dtype: torch.dtype) -> World:
    """Every weight is random: also those that begin as zeros or ones, and so would hide a fault."""
    torch.manual_seed(0)
    with device:
        world = World.untrained(config)
    for name, tensor in world.state_dict().items():
        if name.endswith("modulation"):  # It holds the gates, which begin nearly shut.
            tensor.normal_(std=MODULATION_SPREAD)
        if tensor.is_floating_point() and tensor.min() == tensor.max():
            tensor.add_(CONSTANT_SPREAD * torch.randn_like(tensor))
    return world.cast(dtype)


def random_starts(config: WorldConfig, groups: int) -> StartBatch:
    spec = config.spec
    shape = (groups, 1 + MEMORY_FRAMES, len(spec.cameras), spec.height, spec.width, 3)
    cells = [Cell(mask.task, 0) for mask in config.costs.masks[:1]]  # Any that has a mask.
    return StartBatch(
        np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8),
        np.zeros((groups, MEMORY_FRAMES, spec.action.size), np.float32),
        np.zeros(groups, int),
        (next(iter(config.instructions), ""),) * groups,
        cells=tuple(cells * groups),
    )


def random_actions(world: World, rows: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    actions = torch.rand(rows, CHUNK, world.config.spec.action.size, generator=generator) - 0.5
    return actions.to(world.device)
