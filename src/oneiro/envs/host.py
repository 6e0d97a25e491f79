"""A simulator's own process. It does all its work on one thread, which OpenGL needs."""

from __future__ import annotations

import faulthandler
import importlib
import select
import socket
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Scene
from oneiro.envs.channel import Channel, ready_for_frames
from oneiro.envs.handle import Stepper
from oneiro.envs.worker import Worker

SECONDS_BETWEEN_BEATS = 0.02


class Host:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._incoming = select.poll()
        self._incoming.register(channel.connection, select.POLLIN)
        self._last_beat = 0.0
        self._simulator: Any
        self._stepper: Stepper
        self._worker: Worker

    def serve(self) -> None:
        methods: dict[str, Callable[..., Any]] = {
            "start": self._start,
            "describe": lambda: self._simulator.describe(),
            "reset": lambda scene, cameras: self._stepper.reset(Scene(*scene), cameras),
            "run": self._run,
            "expert_actions": lambda steps: self._stepper.expert_actions(steps),
            "query": lambda name, arguments: self._stepper.query(name, **arguments),
            "rows": self._rows,
        }
        while True:
            method, arguments = self._channel.receive()
            if method == "cancel":  # It came after its chunk had ended.
                continue
            try:
                self._channel.send(["result", methods[method](*arguments)])
            except OneiroError as error:
                self._channel.send(["refused", str(error)])
            except Exception as error:
                traceback.print_exc()
                self._channel.send(["broke", f"{type(error).__name__}: {error}"])

    def is_set(self) -> bool:
        """Asked between two steps: whether to stop. It also shows the parent that steps go on."""
        if time.monotonic() > self._last_beat + SECONDS_BETWEEN_BEATS:
            self._channel.send(["beat", None])
            self._last_beat = time.monotonic()
        # During a chunk the parent sends nothing but a cancellation.
        return bool(self._incoming.poll(0))

    def _start(self, target: str, arguments: dict[str, Any]) -> None:
        module, _, name = target.partition(":")
        make_simulator = partial(getattr(importlib.import_module(module), name), **arguments)
        self._simulator = make_simulator()
        self._stepper, self._worker = Stepper(self._simulator), Worker(make_simulator)

    def _rows(self, name: str, by_row: list[tuple[int, Any]], *arguments: Any) -> Any:
        given = {row: Scene(*value) if name == "reset" else value for row, value in by_row}
        return list(self._worker.call(name, given, *arguments).items())

    def _run(self, actions: Any, cameras: list[str], record: bool) -> Any:
        self._last_beat = time.monotonic()
        return self._stepper.run(actions, cameras, record, cancel=self)


def main() -> None:
    faulthandler.enable()  # So that a crash in native code leaves some last output.
    with suppress(EOFError, ConnectionError):
        Host(Channel(ready_for_frames(socket.socket(fileno=int(sys.argv[-1]))))).serve()
