"""Worker processes that end with their parent, and only with it."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from multiprocessing.context import SpawnProcess
from multiprocessing.process import BaseProcess
from types import ModuleType

MAX_WORKERS = 256
_STARTING = threading.Lock()


@contextmanager
def _without_main_module() -> Iterator[None]:
    """A spawned process would first run the user's script again, unless that has a guard."""
    with _STARTING:
        main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            yield
        finally:
            sys.modules["__main__"] = main


class _Worker(SpawnProcess):
    """Terminals and schedulers signal a whole group, but the parent needs its workers to save.

    Signals that are blocked stay so in a new process, even while it is still importing.
    """

    def start(self) -> None:
        if not hasattr(signal, "pthread_sigmask"):
            with _without_main_module():
                return super().start()
        resource_tracker.ensure_running()  # Starting it unblocks both.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
        try:
            with _without_main_module():
                super().start()
            # The interpreter's exit terminates workers, and waits for them.
            self._popen.terminate = self._popen.kill  # type: ignore[attr-defined]
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)


# Forking a process that holds CUDA or OpenMP threads is unsafe.
CONTEXT = multiprocessing.get_context("spawn")


def start_worker(serve: Callable[[Connection], None]) -> tuple[BaseProcess, Connection]:
    """A process that runs `serve` on one end of a pipe, and the other end.

    `serve` must call `follow_parent`.
    """
    ours, theirs = CONTEXT.Pipe()
    with theirs:  # Or the pipe would outlast the worker.
        process = _Worker(target=serve, args=(theirs,), daemon=True)
        process.start()
    return process, ours


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def follow_parent() -> None:
    """In a worker: leave Ctrl-C to the parent, and exit when it dies, however it dies."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    assert parent is not None

    def exit_with_parent() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()
