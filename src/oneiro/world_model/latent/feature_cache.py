"""What is costly to compute from an episode's frames, kept on disk for the next fit."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from oneiro.backend.weights import read_tensors, write_tensors
from oneiro.core.errors import OneiroError
from oneiro.data.episode import Episode


class CachedValues:
    """One tensor for each episode. Without a folder, nothing is kept.

    `keys` and `maker` together must hold all that a tensor is computed from.
    """

    def __init__(self, folder: Path | None, keys: Mapping[int, object], maker: object) -> None:
        self._paths = {n: folder / _name(key, maker) for n, key in keys.items()} if folder else {}
        self.found: dict[int, Tensor] = {}
        for number, path in self._paths.items():
            with suppress(OneiroError, KeyError):  # One that is missing or damaged is made again.
                self.found[number] = read_tensors(path)["values"]

    def fill(
        self,
        episodes: dict[int, Episode],
        compute: Callable[[dict[int, Episode]], Sequence[Tensor]],
    ) -> None:
        wanted = {n: episode for n, episode in episodes.items() if n not in self.found}
        for number, values in zip(wanted, compute(wanted) if wanted else (), strict=True):
            if self._paths:
                write_tensors(self._paths[number], {"values": values})
            self.found[number] = self.read(number) if self._paths else values

    def read(self, number: int) -> Tensor:
        """Like `found[number]`, but a file's pages leave memory again with this tensor."""
        return read_tensors(self._paths[number])["values"] if self._paths else self.found[number]


def _name(key: object, maker: object) -> str:
    return f"{hashlib.sha256(repr((key, maker)).encode()).hexdigest()[:32]}.safetensors"
