"""An episode's rows while it is played. Encoding them then would disturb the control loop."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import IO

import numpy as np


class Spool:
    """In a file, since a minute of raw pictures takes gigabytes."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._keys, self._count = file, list[str](), 0

    def __len__(self) -> int:
        return self._count

    def add(self, row: Mapping[str, np.ndarray]) -> None:
        self._keys = self._keys or list(row)
        for key in self._keys:
            np.save(self._file, row[key], allow_pickle=False)
        self._count += 1

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        self._file.seek(0)
        for _ in range(self._count):
            yield {key: np.load(self._file) for key in self._keys}
