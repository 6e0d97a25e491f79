"""The pickles that hold CodeWorld-Safe's three heads, read without running them."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from oneiro.core.errors import OneiroError
from oneiro.core.files import refuse_placeholder
from oneiro.core.pickled import plain, stand_ins
from oneiro.core.records import from_plain
from oneiro.world.bundle import Part

T = TypeVar("T")

MAX_FILE_BYTES = 2**30


class Checkpoint:
    def __init__(self, path: Path) -> None:
        refuse_placeholder(path)
        if path.stat().st_size > MAX_FILE_BYTES:
            raise OneiroError(
                f"{path} is over the limit of {MAX_FILE_BYTES >> 30} GiB. Check the file."
            )
        self.path = path
        try:
            with torch.serialization.safe_globals(list(stand_ins())):
                self._content = torch.load(
                    path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path)
                )
        except Exception as error:  # A damaged pickle can raise nearly anything.
            foreign = "GLOBAL" in str(error)
            fault = "names something other than tensors and arrays" if foreign else "is damaged"
            raise OneiroError(
                f"{path} {fault}, or is incomplete. Nothing in it was run. Download it again."
            ) from None

    def weights(self, key: str) -> Part:
        table = self._table(key)
        if not all(isinstance(n, str) and isinstance(t, Tensor) for n, t in table.items()):
            raise self._lacks(f"table of tensors under '{key}'")
        return Part(self.path, table)

    def settings(self, kind: type[T]) -> T:
        """Those entries of its `config` that `kind` has a field for."""
        known = {k: v for k, v in self._table("config").items() if k in kind.__annotations__}
        return from_plain(kind, known, f"The config in {self.path}")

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
