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
from oneiro.serving.connections import connection_limit
from oneiro.serving.heap import return_free_pages
from oneiro.serving.settings import ServerSettings

_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")
SECONDS_TO_RETURN = 2.0
"""For a client whose stream has closed to call again, before its session is closed."""
SECONDS_BETWEEN_CHECKS = 0.25
# A session may hold a connection for good. These stay free for `healthz` and for refusals.
SPARE_CONNECTIONS = 8


class Link(Protocol):
    """A client's connection."""

    def is_closing(self) -> bool: ...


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
    link: Link | None = None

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
    link: Link | None = None
    keeps_link: bool = False
    """That link has carried several of its requests. RPent's clients connect for each call."""
    stream: Link | None = None
    left_at: float | None = None
    """When its client was first seen to have left."""

    def hear(self, link: Link | None) -> None:
        if self.stream and self.has_left():
            self.stream = None  # Its client goes on without it.
        if link is self.link:
            self.keeps_link = True
        elif not (self.link and self.keeps_link) or self.link.is_closing():
            self.link, self.keeps_link = link, False

    def has_left(self) -> bool:
        """Whether its client held connections open, and all of those have closed."""
        held = [link for link in (self.stream, self.link if self.keeps_link else None) if link]
        return bool(held) and all(link.is_closing() for link in held)

    def cancel_calls(self) -> None:
        for call in list(self.calls):
            call.cancelled.set()


class Sessions(Generic[S]):
    """All callers without an id share one further session. `make_state` is told 0 for that, and
    a running number for the others: whoever learns an id can act in its session."""

    def __init__(self, make_state: Callable[[int], S], settings: ServerSettings) -> None:
        self._make_state, self._settings, self._numbers = make_state, settings, count(1)
        self._open: dict[str | None, _Session[S]] = {None: _Session(make_state(0))}
        self._limit = min(settings.max_sessions, connection_limit() - SPARE_CONNECTIONS)

    def __len__(self) -> int:
        return len(self._open) - (None in self._open)

    def __contains__(self, session_id: str) -> bool:
        return session_id in self._open

    def register(self, session_id: str | None) -> bool:
        """Returns whether the session is new. Repeating it is harmless."""
        if session_id is None or not _ID.fullmatch(session_id):
            raise OneiroError(
                "To register, send a session_id of 1 to 64 letters, digits, '_' and '-'."
            )
        if session_id in self._open:
            self._find(session_id).last_used = time.monotonic()
            return False
        if len(self) >= self._limit:
            limit = "--max-sessions" if self._limit == self._settings.max_sessions else "ulimit -n"
            raise OneiroError(
                f"All {len(self)} sessions are in use. Close one, or raise the server's {limit}."
            )
        self._open[session_id] = _Session(self._make_state(next(self._numbers)))
        return True

    async def make_room(self, session_id: str | None) -> None:
        """Before `register`. At the limit, a session whose client has left gives way."""
        if session_id is not None and (own := self._open.get(session_id)) and own.closing:
            await self.close(session_id)
        while session_id not in self._open and len(self) >= self._limit:
            gone = [key for key, one in self._named() if one.closing or one.has_left()]
            if not gone:
                return
            await self.close(min(gone, key=lambda key: self._open[key].last_used))

    def hear(self, call: Call) -> None:
        """Notes the connection that a request came over, whatever its method."""
        if call.session_id is not None and (session := self._open.get(call.session_id)):
            session.hear(call.link)

    def tie(self, session_id: str, stream: Link) -> None:
        """The session now lasts only as long as its client is connected."""
        session = self._find(session_id)
        session.stream, session.left_at = stream, None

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
        reached = len(session.calls)  # First, since a cancelled call may leave at once.
        session.cancel_calls()
        if episode:
            session.state.abort(closing=False)
        return reached

    async def close(self, *session_ids: str | None) -> None:
        """They refuse calls at once. Closing goes on if the caller hangs up."""
        await asyncio.shield(asyncio.gather(*map(self._begin_closing, session_ids)))

    async def close_all(self) -> None:
        await self.close(*self._open)

    async def sweep(self) -> None:
        """Closes idle and abandoned sessions until it is cancelled. The shared one stays."""
        await asyncio.gather(self._sweep_idle(), self._sweep_abandoned())

    async def _sweep_abandoned(self) -> None:
        """Only those with a stream: a proxy or a pool closes the connections of live clients."""
        while True:
            await asyncio.sleep(SECONDS_BETWEEN_CHECKS)
            for session_id, session in self._named():
                if not (session.stream and session.has_left()):
                    session.left_at = None
                elif session.left_at is None:
                    session.left_at = time.monotonic()
                elif time.monotonic() - session.left_at > SECONDS_TO_RETURN:
                    self._begin_closing(session_id)

    async def _sweep_idle(self) -> None:
        while True:
            await asyncio.sleep(self._settings.session_sweep_s)
            latest = time.monotonic() - self._settings.session_timeout_s
            idle = [key for key, one in self._named() if not one.calls and one.last_used < latest]
            await self.close(*idle)  # No call can begin between that check and this.
            return_free_pages()

    def _named(self) -> list[tuple[str, _Session[S]]]:
        return [(key, session) for key, session in self._open.items() if key is not None]

    def _begin_closing(self, session_id: str | None) -> asyncio.Task[None]:
        session = self._open.get(session_id) or self._find(session_id)
        if session.closing is None:
            session.cancel_calls()
            session.state.abort(closing=True)
            session.closing = asyncio.create_task(self._clean_up(session_id, session))
        return session.closing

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
                f"session not found: {session_id!r:.70} was never registered, was closed, lost its "
                f"client, or was idle for {self._settings.session_timeout_s:g} s. Call "
                "session.register."
            )
        return session
