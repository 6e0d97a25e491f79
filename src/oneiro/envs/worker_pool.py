"""Spreading a batch's rows over worker processes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from oneiro.core.errors import OneiroError
from oneiro.core.processes import follow_parent, start_worker
from oneiro.envs.worker import Worker


class WorkerPool:
    """Calls a `Worker` method for some rows. A row always goes to the same worker."""

    def __init__(self, make_worker: Callable[[], Worker], count: int) -> None:
        self._local = make_worker() if count == 1 else None
        self._pipes: list[Connection] = []
        self._processes = []
        for _ in range(0 if self._local else count):
            process, pipe = start_worker(partial(_serve, make_worker))
            self._pipes.append(pipe)
            self._processes.append(process)

    def call(self, method: str, by_row: dict[int, Any], *arguments: Any) -> dict[int, Any]:
        if self._local:
            return dict(getattr(self._local, method)(by_row, *arguments))
        replies: dict[int, Any] = {}
        try:
            for worker, pipe in enumerate(self._pipes):
                share = {row: by_row[row] for row in by_row if row % len(self._pipes) == worker}
                pipe.send((method, share, arguments))
            for pipe in self._pipes:
                replies |= pipe.recv()
        except (EOFError, ConnectionError):
            raise OneiroError(
                "A simulator process ended unexpectedly; its last output is above. "
                "Try again with fewer --workers if memory ran out."
            ) from None
        return replies

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.join()
        for pipe in self._pipes:
            pipe.close()


def _serve(make_worker: Callable[[], Worker], pipe: Connection) -> None:
    follow_parent()
    worker = make_worker()
    try:
        while True:
            method, by_row, arguments = pipe.recv()
            pipe.send(getattr(worker, method)(by_row, *arguments))
    except (EOFError, ConnectionError):
        return
