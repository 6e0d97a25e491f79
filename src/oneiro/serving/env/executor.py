"""Running one session's calls in turn."""

from __future__ import annotations

import asyncio
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from oneiro.serving.env.session import EnvSession
from oneiro.serving.sessions import Call

if TYPE_CHECKING:
    from oneiro.data.steps.folder import Outcome

SECONDS_TO_YIELD = 1.0
"""For a call to heed its episode's cancellation, before its simulator is killed."""


class SessionExecutor:
    """Work stays in order even when a caller hangs up, and so gives up the session's lock early."""

    def __init__(self, session: EnvSession) -> None:
        self._session, self._turn = session, threading.Lock()
        self._thread = ThreadPoolExecutor(1, "session")
        self._ending: Future[None] | None = None
        self._stream: socket.socket | None = None

    async def work(self, call: Call, job: Callable[[EnvSession], Any]) -> Any:
        return await asyncio.wrap_future(self._thread.submit(self._in_turn, call, job))

    def work_here(self, call: Call, job: Callable[[EnvSession], Any]) -> Any:
        """On a stream's thread."""
        if self._ending is not None:
            self._ending.result()
        return self._in_turn(call, job)

    def attach(self, stream: socket.socket | None) -> None:
        """A session has one stream at most, so that its limit is theirs too."""
        if self._stream is not None:
            with suppress(OSError):
                self._stream.shutdown(socket.SHUT_RDWR)
        self._stream = stream

    def abort(self, closing: bool) -> None:
        outcome: Outcome = "abandoned" if closing else "cancelled"
        loop, yielded = asyncio.get_running_loop(), threading.Event()

        def end() -> None:
            with self._turn:
                yielded.set()
                self._session.end(outcome)

        def kill_unless_yielded() -> None:
            if not yielded.is_set():
                loop.run_in_executor(None, self._session.kill, outcome)
                loop.call_later(SECONDS_TO_YIELD, kill_unless_yielded)  # It may have been starting.

        self._ending = self._thread.submit(end)
        loop.call_later(SECONDS_TO_YIELD, kill_unless_yielded)

    async def close(self) -> None:
        try:
            await self.work(Call(None), EnvSession.close)
        finally:
            self.attach(None)
            self._thread.shutdown(wait=False)

    def _in_turn(self, call: Call, job: Callable[[EnvSession], Any]) -> Any:
        with self._turn:
            call.require_wanted()
            self._session.cancelled = call.cancelled
            return job(self._session)
