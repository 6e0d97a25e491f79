"""Randomness that is derived from a seed, so that there is no generator state to lose."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from oneiro.backend.device import sent_to


def derive_seed(seed: int, purpose: str, *counters: int) -> int:
    """An independent seed for one use, such as `derive_seed(seed, "starts", iteration)`."""
    entropy = [seed, zlib.crc32(purpose.encode()), *counters]
    return int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0] >> np.uint64(1))


class Place(NamedTuple):
    """Where one rank's rows begin among those of all ranks, and how many those are."""

    first: int
    total: int


class RowNoise:
    """Draws for every row of the whole batch, so that dropping or sharing out rows shifts none."""

    def __init__(self, seed: int, batch: int, device: torch.device, first: int = 0) -> None:
        self._generator = torch.Generator(device).manual_seed(seed)
        self._batch, self._device, self._first = batch, device, first

    def normal(self, rows: np.ndarray, *shape: int) -> Tensor:
        draws = torch.randn((self._batch, *shape), generator=self._generator, device=self._device)
        return draws[sent_to(self._device, rows + self._first)]


class SceneNoise:
    """A real episode's draws depend on its scene alone, whatever batch it is played in."""

    def __init__(self, scenes: Sequence[tuple[int, int]]) -> None:
        self._generators = [np.random.default_rng(derive_seed(s, "policy", n)) for s, n in scenes]

    def normal(self, rows: np.ndarray, *shape: int) -> Tensor:
        draws = [self._generators[row].standard_normal(shape, np.float32) for row in rows]
        return torch.from_numpy(np.stack(draws))
