"""Progress and messages on stderr: bars on a terminal, and plain lines in a log."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta

from rich import progress as bars
from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from oneiro.core.monitor import Monitor, Progress
from oneiro.core.progress import current_progress

SECONDS_BETWEEN_LINES = 15

Display = Callable[[float, str], None]


class Terminal(Monitor):
    def __init__(self) -> None:
        # Markup is off, so that a user's paths and instructions stay text.
        self._console = Console(
            stderr=True, markup=False, highlight=False, emoji=False, force_jupyter=False
        )
        self._published = current_progress()

    def info(self, message: str) -> None:
        self._console.print(message, soft_wrap=True)

    def warn(self, message: str) -> None:
        self._console.print(f"warning: {message}", style="yellow", soft_wrap=True)

    def stage(self, message: str) -> None:
        self._published.stage(message)
        self.info(message)

    @contextmanager
    def task(self, name: str, total: float, completed: float = 0) -> Iterator[Progress]:
        display = self._bar if self._console.is_terminal else self._lines
        with (
            display(name, total, completed) as show,
            self._published.task(name, total, completed) as publish,
        ):

            def report(
                completed: float, note: str = "", curves: Mapping[str, float] | None = None
            ) -> None:
                show(completed, note)
                publish(completed, note, curves)

            yield report

    @contextmanager
    def _bar(self, name: str, total: float, first: float) -> Iterator[Display]:
        bar = bars.Progress(
            bars.TextColumn("{task.description:<9}"),
            bars.BarColumn(),
            bars.TaskProgressColumn(),
            bars.TimeElapsedColumn(),
            bars.TextColumn("left"),
            bars.TimeRemainingColumn(),
        )
        task = bar.add_task(name, total=total, completed=first)  # type: ignore[arg-type]
        with Live(bar, console=self._console, redirect_stdout=False) as live:

            def report(completed: float, note: str = "") -> None:
                bar.update(task, completed=completed)
                live.update(Group(bar, Text(note, style="dim")) if note else bar)

            yield report

    @contextmanager
    def _lines(self, name: str, total: float, first: float) -> Iterator[Display]:
        began = shown = time.monotonic()

        def report(completed: float, note: str = "") -> None:
            nonlocal shown
            now = time.monotonic()
            if completed > first and (now - shown > SECONDS_BETWEEN_LINES or completed >= total):
                shown, spent = now, now - began
                left = spent * (total - completed) / (completed - first)
                times = f"{_clock(spent)} spent, {_clock(left)} left"
                self.info(
                    f"{name} {completed / total:.0%}, {times}" + (f": {note}" if note else "")
                )

        yield report


def _clock(seconds: float) -> timedelta:
    return timedelta(seconds=round(seconds))
