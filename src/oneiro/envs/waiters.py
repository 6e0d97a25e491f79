"""Threads that wait for simulators outside this process, and that closing ends at once."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from oneiro.core.interrupts import POLL_SECONDS, AbandonedError

T = TypeVar("T")


class Waiters:
    """There is one closer for each simulator, which makes its call that is under way fail."""

    def __init__(self, closers: Sequence[Callable[[], None]]) -> None:
        self._closers, self._threads = closers, ThreadPoolExecutor(len(closers))
        self._changed, self._under_way, self._closed = threading.Condition(), 0, False

    def submit(self, call: Callable[..., T], *arguments: Any) -> Future[T]:
        return self._threads.submit(self.run, call, *arguments)

    def stop(self) -> bool:
        """Lets no further call begin. Returns whether none is under way."""
        with self._changed:
            self._closed = True
            return not self._under_way

    def close(self) -> None:
        """From any thread, any number of times."""
        self.stop()
        # A call may start its simulator just after that was closed, so closing is repeated.
        self._close_all()
        while not self._await_calls():
            self._close_all()
        self._close_all()
        self._threads.shutdown()  # Cancelling a queued call would not wake `as_completed`.

    def run(self, call: Callable[..., T], *arguments: Any) -> T:
        """In the caller's own thread."""
        with self._changed:
            if self._closed:
                raise AbandonedError
            self._under_way += 1
        try:
            return call(*arguments)
        finally:
            with self._changed:
                self._under_way -= 1
                self._changed.notify_all()

    def _await_calls(self) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._under_way, POLL_SECONDS)

    def _close_all(self) -> None:
        """Side by side, since a stalled server takes seconds for each."""
        with ThreadPoolExecutor(len(self._closers)) as threads:
            list(threads.map(lambda close: close(), self._closers))
