"""What a server keeps for each client. All but `visit` runs on the event loop."""

from __future__ import annotations

import asyncio
import re
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Generic, Protocol, TypeVar

from oneiro.core.errors import OneiroError
from oneiro.serving.heap import return_free_pages
from oneiro.serving.settings import ServerSettings

_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")


class State(Protocol):
    def abort(self, closing: bool) -> None:
        """End the episode soon, even if the call under way ignores its cancellation."""

    async def close(self) -> None: ...


S = TypeVar("S", bound=State)


@dataclass(eq=False)
class Call:
    """Who is calling comes from the request's envelope, never from a method's arguments."""

    session_id: str | None
    cancelled: threading.Event = field(default_factory=threading.Event)

    def require_wanted(self) -> None:
        if self.cancelled.is_set():
            raise OneiroError("The call was cancelled before it began, and changed nothing.")


@dataclass(eq=False)
class _Session(Generic[S]):
    state: S
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    calls: set[Call] = field(default_factory=set)
    """Those under way or waiting for the lock."""
    last_used: float = field(default_factory=time.monotonic)
    closing: asyncio.Task[None] | None = None

    def cancel_calls(self) -> None:
        for call in list(self.calls):
            call.cancelled.set()


class Sessions(Generic[S]):
    """All callers without an id share one further session. `make_state` is told 0 for that, and
    a running number for the others: whoever learns an id can act in its session."""

    def __init__(self, make_state: Callable[[int], S], settings: ServerSettings) -> None:
        self._make_state, self._settings, self._numbers = make_state, settings, count(1)
        self._open: dict[str | None, _Session[S]] = {None: _Session(make_state(0))}

    def __len__(self) -> int:
        return len(self._open) - (None in self._open)

    def __contains__(self, session_id: str) -> bool:
        return session_id in self._open

    def register(self, session_id: str | None) -> None:
        """Repeating it is harmless."""
        if session_id is None or not _ID.fullmatch(session_id):
            raise OneiroError(
                "To register, send a session_id of 1 to 64 letters, digits, '_' and '-'."
            )
        if session_id in self._open:
            self._find(session_id).last_used = time.monotonic()
        elif len(self) >= self._settings.max_sessions:
            raise OneiroError(
                f"All {len(self)} sessions are in use. Close one, or raise the server's "
                "--max-sessions."
            )
        else:
            self._open[session_id] = _Session(self._make_state(next(self._numbers)))

    def require_known(self, call: Call) -> None:
        self._find(call.session_id).last_used = time.monotonic()

    @asynccontextmanager
    async def use(self, call: Call) -> AsyncIterator[S]:
        """The caller's state, under its lock."""
        with self.visit(call) as state:
            async with self._open[call.session_id].lock:
                call.require_wanted()
                yield state

    @contextmanager
    def visit(self, call: Call) -> Iterator[S]:
        """The same without the lock, from any thread. The call can still be cancelled."""
        session = self._find(call.session_id)
        session.calls.add(call)
        try:
            yield session.state
        finally:
            session.last_used = time.monotonic()
            session.calls.discard(call)

    def cancel(self, session_id: str | None, episode: bool) -> int:
        """Takes no lock, and no later call is affected. Returns how many calls it reached."""
        session = self._find(session_id)
        session.cancel_calls()
        if episode:
            session.state.abort(closing=False)
        return len(session.calls)

    async def close(self, session_id: str | None) -> None:
        session = self._open.get(session_id)
        if session is None or session.closing is None:
            session = self._find(session_id)
            session.cancel_calls()
            session.state.abort(closing=True)
            session.closing = asyncio.create_task(self._clean_up(session_id, session))
        await asyncio.shield(session.closing)  # It goes on if the caller hangs up.

    async def close_all(self) -> None:
        await asyncio.gather(*map(self._close_if_open, list(self._open)))

    async def sweep(self) -> None:
        """Closes idle sessions until it is cancelled. The shared one never expires."""
        while True:
            await asyncio.sleep(self._settings.session_sweep_s)
            await asyncio.gather(*map(self._close_if_idle, self._open.keys() - {None}))
            return_free_pages()

    async def _close_if_open(self, session_id: str | None) -> None:
        if session_id in self._open:
            await self.close(session_id)

    async def _close_if_idle(self, session_id: str | None) -> None:
        # Nothing else runs between this check and the moment the session refuses further calls.
        session = self._open.get(session_id)
        latest = time.monotonic() - self._settings.session_timeout_s
        if session and not session.calls and session.last_used < latest:
            await self.close(session_id)

    async def _clean_up(self, session_id: str | None, session: _Session[S]) -> None:
        try:
            async with session.lock:
                await session.state.close()
        finally:
            del self._open[session_id]

    def _find(self, session_id: str | None) -> _Session[S]:
        session = self._open.get(session_id)
        if session is None or session.closing:
            raise OneiroError(
                f"session not found: {session_id!r:.70} was never registered, was closed, or was "
                f"idle for {self._settings.session_timeout_s:g} s. Call session.register."
            )
        return session
