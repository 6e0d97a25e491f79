"""Randomness that is derived from a seed, so that there is no generator state to lose."""

from __future__ import annotations

import zlib

import numpy as np
import torch
from torch import Tensor


def derive_seed(seed: int, purpose: str, *counters: int) -> int:
    """An independent seed for one use, such as `derive_seed(seed, "starts", iteration)`."""
    entropy = [seed, zlib.crc32(purpose.encode()), *counters]
    return int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0] >> np.uint64(1))


class RowNoise:
    """Draws for every row of the original batch, so that dropping rows shifts nobody's noise."""

    def __init__(self, seed: int, batch: int, device: torch.device) -> None:
        self._generator = torch.Generator(device).manual_seed(seed)
        self._batch, self._device = batch, device

    def normal(self, rows: np.ndarray, *shape: int) -> Tensor:
        draws = torch.randn(self._batch, *shape, generator=self._generator, device=self._device)
        return draws[torch.as_tensor(rows, device=self._device)]
