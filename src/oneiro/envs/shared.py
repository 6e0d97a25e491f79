"""Spreading a batch's rows over processes of a simulator's own interpreter, many rows to each."""

from __future__ import annotations

from typing import Any

from oneiro.envs.process import Launch, SimulatorProcess
from oneiro.envs.waiters import Waiters


class SharedProcesses:
    """Called like `WorkerPool`. Each process has a thread, which only waits for it."""

    def __init__(self, launch: Launch, count: int) -> None:
        self._processes = [SimulatorProcess(launch) for _ in range(count)]
        self._threads = Waiters([process.close for process in self._processes])

    def call(self, method: str, by_row: dict[int, Any], *arguments: Any) -> dict[int, Any]:
        shares: dict[SimulatorProcess, dict[int, Any]] = {}
        for row, value in by_row.items():
            shares.setdefault(self._processes[row % len(self._processes)], {})[row] = value
        calls = [
            self._threads.submit(process.call_rows, method, share, *arguments)
            for process, share in shares.items()
        ]
        return {row: reply for call in calls for row, reply in call.result().items()}

    def close(self) -> None:
        self._threads.close()
