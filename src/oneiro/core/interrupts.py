"""Ctrl-C and SIGTERM: stopping soon, at a point where the work can be saved."""

from __future__ import annotations

import math
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from types import FrameType
from typing import TypeVar

T = TypeVar("T")

# `timeout` signals a command and then its whole group. That is one request, not two.
ECHO_SECONDS = 2
POLL_SECONDS = 0.1

_heeded: ContextVar[threading.Event | None] = ContextVar("heeded", default=None)


@contextmanager
def sigterm_as_interrupt() -> Iterator[threading.Event]:
    """SIGTERM does whatever Ctrl-C would do at that moment, and sets the event."""
    terminated, last = threading.Event(), -math.inf

    def handle(_: int, frame: FrameType | None) -> None:
        nonlocal last
        if time.monotonic() < last + ECHO_SECONDS:
            return
        last = time.monotonic()
        terminated.set()
        on_ctrl_c = signal.getsignal(signal.SIGINT)  # A background job ignores it.
        (on_ctrl_c if callable(on_ctrl_c) else signal.default_int_handler)(signal.SIGINT, frame)

    with _handling(signal.SIGTERM, handle):
        yield terminated


@contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """The first Ctrl-C only sets the event, and is raised at the end. A second raises at once."""
    requested = threading.Event()

    def handle(*_: object) -> None:
        if requested.is_set():
            raise KeyboardInterrupt
        requested.set()
        with suppress(OSError):  # Not `print`, which the signal may have interrupted.
            os.write(2, b"\nSaving. A second Ctrl-C stops without that.\n")

    with _handling(signal.SIGINT, handle):
        yield requested
    if requested.is_set():
        raise KeyboardInterrupt


@contextmanager
def abandoned_at(requested: threading.Event | None) -> Iterator[None]:
    """Around work that changes nothing, so that `stop_if_asked` may cut it short."""
    token = _heeded.set(requested)
    try:
        yield
    finally:
        _heeded.reset(token)


class AbandonedError(Exception):
    """Work was given up at another's request, who will then save or report."""


def stop_if_asked() -> None:
    if (requested := _heeded.get()) and requested.is_set():
        raise AbandonedError


def result_of(future: Future[T]) -> T:
    """Waits for it, but stops if asked."""
    # `wait` does not count a future that its pool cancelled on shutting down.
    while not (wait([future], POLL_SECONDS).done or future.cancelled()):
        stop_if_asked()
    return future.result()


def in_daemon_thread(call: Callable[[], T]) -> Future[T]:
    """For a call that nothing can cut short. Python's exit would wait for a pool's thread."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


@contextmanager
def _handling(number: int, handle: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(number, handle)
    try:
        yield
    finally:
        if signal.getsignal(number) is handle:  # A rank that is stopping ignores it for good.
            signal.signal(number, previous)
