"""How long jobs tell their caller what they are doing."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol


class Progress(Protocol):
    def __call__(self, completed: float, note: str = "") -> None: ...


class Monitor:
    """Ignores everything. The command line overrides it to print."""

    def info(self, message: str) -> None:
        pass

    def warn(self, message: str) -> None:
        pass

    @contextmanager
    def task(self, name: str, total: float, completed: float = 0) -> Iterator[Progress]:
        yield lambda completed, note="": None


SILENT = Monitor()
