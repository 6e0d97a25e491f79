"""Training on more than fits in memory: a random sample at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch

from oneiro.backend.device import scaled_to_card
from oneiro.backend.noise import derive_seed

HOST_ROOM, GPU_ROOM = 96 * 2**20, 4 * 2**30
FEWEST_PARTS = 16
# On a GPU, each new sample also costs a new graph.
FEWEST_GPU_STEPS = 500


def room_on(device: torch.device) -> int:
    return scaled_to_card(GPU_ROOM, device) if device.type == "cuda" else HOST_ROOM


def sample_within(sizes: Sequence[int], room: int, seed: int) -> list[int]:
    """Random positions, in order, whose sizes fill the room. It takes a few however large."""
    order = np.random.default_rng(seed).permutation(len(sizes))
    count = np.searchsorted(np.asarray(sizes)[order].cumsum(), room, side="right")
    return sorted(order[: max(FEWEST_PARTS, int(count))].tolist())


class Rotation:
    """A sample is held until as many examples have been drawn as it has."""

    def __init__(
        self,
        sizes: Sequence[int],
        load: Callable[[list[int]], int],
        device: torch.device,
        seed: int,
    ) -> None:
        """`load` takes the parts at some positions into memory, and counts their examples."""
        self._sizes, self._load, self._room, self._seed = sizes, load, room_on(device), seed
        self._fewest_steps = FEWEST_GPU_STEPS if device.type == "cuda" else 1
        self._take(0)

    def renew(self, steps: int, batch: int) -> bool:
        held = steps - self._taken_at
        if self._has_all or held < self._fewest_steps or held * batch < self._examples:
            return False
        self._take(steps)
        return True

    def _take(self, steps: int) -> None:
        chosen = sample_within(self._sizes, self._room, derive_seed(self._seed, "sample", steps))
        self._has_all, self._taken_at = len(chosen) == len(self._sizes), steps
        self._examples = self._load(chosen)
