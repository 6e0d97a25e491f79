"""What WoVR's own environment does differently from ours. `--reference` turns all of it on.

CodeWorld-Safe's shares only `to_model` and `from_model`.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from oneiro.world.config import CLEAN_LATENTS

REWARD_SCALE = 5.0


def round_trip(frames: Tensor) -> Tensor:
    """uint8 to [-1, 1] and back, truncating. It lowers the levels 1 to 63 by one."""
    # A tensor as the divisor: a GPU would multiply by a plain number's rounded reciprocal.
    signed = frames.float() / torch.full((), 255.0, device=frames.device) * 2 - 1
    return ((signed + 1) / 2 * 255).to(torch.uint8)


def to_model(frames: Tensor, dtype: torch.dtype) -> Tensor:
    """uint8 to [-1, 1], rounding to `dtype` after every operation."""
    return frames.to(dtype) * (2 / 255) - 1


def from_model(pictures: Tensor) -> Tensor:
    """[-1, 1] to uint8, truncating, in the pictures' own precision."""
    return ((pictures + 1) * 127.5).clamp(0, 255).to(torch.uint8)


def relative_rewards(success: Tensor, before: Tensor) -> Tensor:
    """Pays each change in [B, K] success bits, so a success that does not last is taken back."""
    return REWARD_SCALE * torch.cat([before[:, None], success], dim=1).float().diff(dim=1)


class FixedNoise:
    """The same draw for every chunk: seed 0, on the CPU, and over the clean latents too."""

    def __init__(
        self, batch: int, latent_shape: tuple[int, int, int], device: torch.device, first: int = 0
    ) -> None:
        channels, *cells = latent_shape
        generator = torch.Generator().manual_seed(0)
        whole = torch.randn(batch, channels, 2 * CLEAN_LATENTS, *cells, generator=generator)
        self._draws = whole[first:, :, CLEAN_LATENTS:].to(device)

    def normal(self, rows: np.ndarray, *shape: int) -> Tensor:
        return self._draws[torch.as_tensor(rows, device=self._draws.device)]
