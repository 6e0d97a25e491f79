"""Spreading a batch over processes, many rows to each. A row always goes to the same one."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Simulator
from oneiro.core.processes import follow_parent, start_worker
from oneiro.envs.process import Launch, SimulatorProcess
from oneiro.envs.waiters import Waiters
from oneiro.envs.worker import Worker


class WorkerPool:
    """Called like a `Worker`. Its processes run this interpreter."""

    def __init__(self, make_simulator: Callable[[], Simulator], count: int) -> None:
        self._workers = [start_worker(partial(_serve, make_simulator)) for _ in range(count)]

    def call(self, method: str, by_row: dict[int, Any], *arguments: Any) -> dict[int, Any]:
        pipes = [pipe for _, pipe in self._workers]
        try:
            for pipe, share in zip(pipes, _shares(by_row, len(pipes)), strict=True):
                pipe.send((method, share, *arguments))
            return {row: reply for pipe in pipes for row, reply in pipe.recv().items()}
        except (EOFError, ConnectionError):
            raise OneiroError(
                "A simulator process ended unexpectedly; its last output is above. "
                "Try again with fewer --workers if memory ran out."
            ) from None

    def close(self) -> None:
        for process, pipe in self._workers:
            process.kill()
            process.join()
            pipe.close()


class SharedProcesses:
    """The same in a simulator's own interpreter. Each process has a thread, which waits for it."""

    def __init__(self, launch: Launch, count: int) -> None:
        self._processes = [SimulatorProcess(launch) for _ in range(count)]
        self._threads = Waiters([process.close for process in self._processes])

    def call(self, method: str, by_row: dict[int, Any], *arguments: Any) -> dict[int, Any]:
        shares = _shares(by_row, len(self._processes))
        calls = [
            self._threads.submit(process.call_rows, method, share, *arguments)
            for process, share in zip(self._processes, shares, strict=True)
            if share
        ]
        return {row: reply for call in calls for row, reply in call.result().items()}

    def close(self) -> None:
        self._threads.close()


def _shares(by_row: dict[int, Any], count: int) -> list[dict[int, Any]]:
    return [{row: by_row[row] for row in by_row if row % count == one} for one in range(count)]


def _serve(make_simulator: Callable[[], Simulator], pipe: Connection) -> None:
    follow_parent()
    worker = Worker(make_simulator)
    with suppress(EOFError, ConnectionError):
        while True:
            pipe.send(worker.call(*pipe.recv()))
