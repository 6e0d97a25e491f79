"""How long jobs tell their caller what they are doing."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Protocol, TypeVar

T = TypeVar("T")


class Progress(Protocol):
    def __call__(
        self, completed: float, note: str = "", curves: Mapping[str, float] | None = None
    ) -> None:
        """`curves` are the latest values of what the dashboard draws, such as a loss."""


def counted(items: Iterable[T], progress: Progress) -> Iterator[T]:
    """Reports each item as it is taken."""
    for count, item in enumerate(items, start=1):
        progress(count)
        yield item


def report_success(progress: Progress, completed: float, successes: Sequence[bool]) -> None:
    """`successes` are the outcomes of the real episodes so far."""
    rate = float(sum(successes) / len(successes))
    note = f"measured success {rate:.0%} in {len(successes)} episodes"
    progress(completed, note, {"measured success": rate})


class Monitor:
    """Ignores everything. The command line overrides it to print."""

    def info(self, message: str) -> None:
        pass

    def warn(self, message: str) -> None:
        pass

    def warn_each(self, messages: Iterable[str]) -> None:
        for message in messages:
            self.warn(message)

    def stage(self, message: str) -> None:
        """Says what the tasks that follow are for."""
        self.info(message)

    @contextmanager
    def task(self, name: str, total: float, completed: float = 0) -> Iterator[Progress]:
        yield lambda completed, note="", curves=None: None


SILENT = Monitor()
