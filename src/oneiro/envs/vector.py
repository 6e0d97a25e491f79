"""One simulator for each row of a batch, each outside this process, and restarted if it is lost."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from concurrent.futures import as_completed
from functools import partial
from typing import Any, TypeVar

import numpy as np

from oneiro.core.interfaces import Scene
from oneiro.core.monitor import Monitor
from oneiro.envs.handle import Handle, Report, SimulatorLostError
from oneiro.envs.kind import EnvKind
from oneiro.envs.spares import keep, take_or_open
from oneiro.envs.waiters import Waiters

T = TypeVar("T")


class VectorEnv:
    """Called like a `Worker`. Each row has a thread, which only waits for its simulator."""

    def __init__(self, kind: EnvKind, size: int, monitor: Monitor) -> None:
        self._members = [Member(kind, monitor) for _ in range(size)]
        self._threads = Waiters([member.close for member in self._members])
        self._is_lane = False

    def call(self, method: str, by_row: dict[int, Any], *arguments: Any) -> dict[int, Any]:
        if self._is_lane:  # Its simulator would stand still while two threads wake each other.
            call = getattr(self._members[0], method)
            return {row: self._threads.run(call, by_row[row], *arguments) for row in by_row}
        rows = {
            self._threads.submit(getattr(self._members[row], method), value, *arguments): row
            for row, value in by_row.items()
        }
        return {rows[future]: future.result() for future in as_completed(rows)}

    def split(self) -> list[VectorEnv]:
        """One for each simulator, to be called from a thread each. They close with this one."""
        parts = [copy.copy(self) for _ in self._members]
        for part, member in zip(parts, self._members, strict=True):
            part._members, part._is_lane = [member], len(parts) > 1
        return parts

    def close(self) -> None:
        if self._threads.stop():
            for member in self._members:
                member.release()
        self._threads.close()


class Member:
    """It keeps its episode's actions, so that a new simulator can be brought to the same point."""

    def __init__(self, kind: EnvKind, monitor: Monitor) -> None:
        self._kind, self._monitor = kind, monitor
        self._handle: Handle = take_or_open(kind)
        self._closed = False

    def reset(self, scene: Scene, cameras: Sequence[str]) -> Report:
        self._scene, self._cameras, self._restarted = scene, cameras, False
        self._chunks: list[np.ndarray] = []
        self._latest: Report | None = None
        self._latest = self._surviving(partial(self._handle.reset, scene, cameras))
        return self._latest

    def run(self, actions: np.ndarray, cameras: Sequence[str], record: bool) -> Report:
        self._latest = self._surviving(partial(self._handle.run, actions, cameras, record))
        self._chunks.append(actions)
        return self._latest

    def expert_actions(self, steps: int) -> np.ndarray:
        return self._surviving(partial(self._handle.expert_actions, steps))

    def release(self) -> None:
        """Between calls. It offers the running simulator to a later stage."""
        if keep(self._kind, self._handle):
            self._handle = self._kind.open()  # One that has not started.

    def close(self) -> None:
        self._closed = True
        self._handle.close()

    def _surviving(self, call: Callable[[], T]) -> T:
        """One restart is allowed in an episode."""
        while True:
            try:
                return call()
            except SimulatorLostError as error:
                where = f"episode {self._scene.number} of {self._kind.name}"
                if self._restarted or self._closed or not self._restart(where, error):
                    raise SimulatorLostError(
                        f"A restart did not save {where}, which is left unscored. {error.reason}",
                        error.output,
                    ) from None

    def _restart(self, where: str, error: SimulatorLostError) -> bool:
        """Whether a new simulator, given the same actions, came to the same state."""
        self._monitor.warn(f"{error.reason} Restarting it to continue {where}.")
        self._restarted = True
        if (before := self._latest) is None:
            return True
        # Only where there is no state do frames have to show that the episode is the same.
        cameras = () if before.states.size else self._cameras
        try:
            after = self._handle.reset(self._scene, cameras)
            for actions in self._chunks:
                after = self._handle.run(actions, cameras)
        except SimulatorLostError:
            return False
        old, new = (side.frames if cameras else side.states for side in (before, after))
        return np.array_equal(old[-1], new[-1]) and not after.ended
