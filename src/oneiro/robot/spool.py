"""An episode from its first step until its dataset holds it, whatever stops the program.

Its rows are raw, since encoding them while it is played would disturb the control loop.
"""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from oneiro.core.files import flush, read_document, write_document, writing


@dataclass(frozen=True)
class Unsaved:
    task: str
    success: bool | None = None
    number: int | None = None
    """Once it has ended, the number that it is to have in its dataset."""


class Spool:
    def __init__(self, root: Path) -> None:
        self.folder = root.with_name(f"{root.name}-unsaved")
        self._header, self._rows = self.folder / "episode.json", self.folder / "rows.npy"

    def begin(self, task: str) -> None:
        self.discard()
        self._write(Unsaved(task))

    def add(self, row: Mapping[str, np.ndarray]) -> None:
        with writing(self._rows), self._rows.open("ab") as file:
            for array in (np.array(list(row)), *row.values()):
                np.save(file, array, allow_pickle=False)

    def end(self, success: bool | None, number: int) -> None:
        flush(self._rows)
        self._write(replace(self.read(), success=success, number=number))

    def read(self) -> Unsaved:
        return read_document(self._header, "unsaved-episode", Unsaved)

    def has_rows(self) -> bool:
        return self._header.is_file() and self._rows.is_file() and any(self)

    def discard(self) -> None:
        self._header.unlink(missing_ok=True)
        with suppress(FileNotFoundError):
            shutil.rmtree(self.folder)

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        """A row that a kill or a full disk cut short is left out."""
        with self._rows.open("rb") as file, suppress(EOFError, ValueError):
            while True:
                yield {str(key): np.load(file) for key in np.load(file)}

    def _write(self, header: Unsaved) -> None:
        write_document(self._header, "unsaved-episode", header, recorded=False)
