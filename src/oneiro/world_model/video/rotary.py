"""The rotary position code over frame, row and column."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor


@cache
def rotary_turns(grid: tuple[int, int, int], head_size: int, device: torch.device) -> Tensor:
    """[frames, rows * columns, 1, head_size / 2] unit complex numbers.

    Not a buffer, since casting a model to bf16 would round it.
    """
    spatial = head_size // 6
    pairs = (head_size // 2 - 2 * spatial, spatial, spatial)
    positions = torch.meshgrid(*(torch.arange(n, dtype=torch.float64) for n in grid), indexing="ij")
    angles = torch.cat(
        [
            position[..., None] * 10000 ** (-torch.arange(count, dtype=torch.float64) / count)
            for position, count in zip(positions, pairs, strict=True)
        ],
        dim=-1,
    ).flatten(1, 2)
    return torch.polar(torch.ones_like(angles), angles)[:, :, None].to(device, torch.complex64)


def rotate(x: Tensor, turns: Tensor) -> Tensor:
    """Turn each adjacent pair of channels in [B, frames, tokens, heads, head_size]."""
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns).flatten(-2).to(x.dtype)
