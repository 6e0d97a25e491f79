"""One simulator in a subprocess of its own, with time-outs."""

from __future__ import annotations

import os
import select
import signal
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Scene
from oneiro.envs.channel import Channel
from oneiro.envs.handle import Flag, Report, SimulatorLostError
from oneiro.envs.options import DEFAULT_OPTIONS

if TYPE_CHECKING:
    from oneiro.envs.child import Child

# In multiples of the time that a step may take.
RESET_ALLOWANCE, START_ALLOWANCE = 4, 10
POLL_MILLISECONDS = 20
# Simulators run side by side, one to a core.
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


@dataclass(frozen=True)
class Launch:
    """All that it takes to start a simulator in another process."""

    target: str
    """`module:name` of what makes the `Simulator`, given `arguments`."""
    arguments: dict[str, Any] = field(default_factory=dict)
    python: str = sys.executable
    environ: dict[str, str | None] = field(default_factory=dict)
    """Changes to our own environment variables; None unsets one."""
    timeout: float = DEFAULT_OPTIONS.simulator_timeout
    compiles: bool = False
    """Its first step compiles code, and so may take as long as a start."""
    shared: bool = False
    """One process may run many of its simulators."""


class SimulatorProcess:
    """A `Handle`. The process starts with the first reset, and again with the first after a loss.

    `close` may be called from any thread, and makes a call that is under way fail at once.
    """

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self._child: Child | None = None
        self._has_stepped = False

    @property
    def pid(self) -> int | None:
        child = self._child
        return child.pid if child and child.running else None

    def start(self) -> None:
        """Unless it is running."""
        from oneiro.envs.child import Child  # It needs POSIX, and `tabletop` does not need it.

        if self.pid is not None:
            return
        self.close()
        launch, self._has_stepped = self.launch, False
        environ = ONE_THREAD | dict(os.environ) | launch.environ
        self._child = Child(launch.python, {k: v for k, v in environ.items() if v is not None})
        try:
            self._call("start", START_ALLOWANCE, launch.target, launch.arguments)
        except OneiroError:
            self.close()
            raise

    def describe(self) -> dict[str, Any]:
        """What the simulator's `describe` says, for one whose spec only it knows."""
        self.start()
        return dict(self._call("describe", START_ALLOWANCE))

    def reset(self, scene: Scene, cameras: Sequence[str]) -> Report:
        self.start()
        return Report(*self._call("reset", RESET_ALLOWANCE, scene, cameras))

    def run(
        self,
        actions: np.ndarray,
        cameras: Sequence[str],
        record: bool = False,
        cancel: Flag | None = None,
    ) -> Report:
        allowance = START_ALLOWANCE if self.launch.compiles and not self._has_stepped else 1
        report = Report(*self._call("run", allowance, actions, cameras, record, cancel=cancel))
        self._has_stepped = True
        return report

    def expert_actions(self, steps: int) -> np.ndarray:
        return np.asarray(self._call("expert_actions", RESET_ALLOWANCE, steps))

    def query(self, name: str, /, **arguments: Any) -> Any:
        return self._call("query", RESET_ALLOWANCE, name, arguments)

    def call_rows(self, name: str, by_row: dict[int, Any], *arguments: Any) -> dict[int, Any]:
        """Call a `Worker` method, with a simulator in this process for each row."""
        if name == "reset":
            self.start()
        replies = self._call("rows", RESET_ALLOWANCE, name, list(by_row.items()), *arguments)
        return {
            row: reply if name == "expert_actions" else Report(*reply) for row, reply in replies
        }

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            child.end()

    def _call(self, method: str, allowance: int, *given: Any, cancel: Flag | None = None) -> Any:
        if (child := self._child) is None:
            raise OneiroError("No episode has begun. Reset first.")
        seconds = allowance * self.launch.timeout
        try:
            child.connection.settimeout(seconds)
            Channel(child.connection).send([method, given])
            outcome, content = _await_reply(child, seconds, cancel)
        except TimeoutError:
            self._lose(child, f"stalled for {seconds:g} s (the limit is --simulator-timeout)")
        except (EOFError, OSError):
            self._lose(child, _how_it_ended(child.end(grace=1)))
        except KeyboardInterrupt:  # Its late reply would be taken for the next call's.
            self.close()
            raise
        if outcome == "broke":
            self._lose(child, f"raised {content:.500}")
        if outcome == "refused":
            raise OneiroError(content)
        return content

    def _lose(self, child: Child, what: str) -> NoReturn:
        self.close()
        child.end()
        raise SimulatorLostError(f"The simulator {what}.", child.last_output()) from None


def _await_reply(child: Child, seconds: float, cancel: Flag | None) -> tuple[str, Any]:
    """The clock restarts whenever the simulator says that it has made another step."""
    channel, incoming = Channel(child.connection), select.poll()
    incoming.register(child.connection, select.POLLIN)
    deadline = time.monotonic() + seconds
    while True:
        if cancel is not None and cancel.is_set():
            channel.send(["cancel", []])
            cancel = None
        if incoming.poll(POLL_MILLISECONDS):
            outcome, content = channel.receive()
            if outcome != "beat":
                return outcome, content
            deadline = time.monotonic() + seconds
        elif not child.running:  # A process that it forked may still hold the connection open.
            raise EOFError
        elif time.monotonic() > deadline:
            raise TimeoutError


def _how_it_ended(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    hint = ", as when memory runs out" if -status == signal.SIGKILL else ""
    return f"was ended by signal {-status} ({signal.strsignal(-status)}){hint}"
