"""The pickles that hold CodeWorld-Safe's three small networks, read without running them."""

from __future__ import annotations

from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from oneiro.backend.weights import read_pickle
from oneiro.core.errors import OneiroError
from oneiro.core.pickled import plain
from oneiro.core.records import from_known
from oneiro.world_model.video.bundles import Part

T = TypeVar("T")

MAX_FILE_BYTES = 2**30


class Checkpoint:
    def __init__(self, path: Path) -> None:
        if path.is_file() and path.stat().st_size > MAX_FILE_BYTES:
            raise OneiroError(
                f"{path} is over the limit of {MAX_FILE_BYTES >> 30} GiB. Check the file."
            )
        self.path, self._content = path, read_pickle(path, with_arrays=True)

    def weights(self, key: str) -> Part:
        table = self._table(key)
        if not all(isinstance(n, str) and isinstance(t, Tensor) for n, t in table.items()):
            raise self._lacks(f"table of tensors under '{key}'")
        return Part(self.path, table)

    def settings(self, kind: type[T]) -> T:
        """Those entries of its `config` that `kind` has a field for."""
        return from_known(kind, self._table("config"), f"The config in {self.path}")

    def numbers(self, key: str) -> Tensor:
        """From a NumPy array, a tensor or a list."""
        try:
            value = plain(self._content[key])
            return torch.tensor(value if isinstance(value, list) else value.tolist()).float()
        except Exception:  # Whatever else it is.
            raise self._lacks(f"array of numbers under '{key}'") from None

    def _table(self, key: str) -> dict[Any, Any]:
        table = self._content.get(key) if isinstance(self._content, dict) else None
        if not isinstance(table, dict):
            raise self._lacks(f"table under '{key}'")
        return table

    def _lacks(self, what: str) -> OneiroError:
        return OneiroError(f"{self.path} holds no {what}. Download it again.")
