"""Accepting connections, within the files that this process may open.

asyncio's own server accepts without a limit, and logs each failure once the files have run out.
"""

from __future__ import annotations

import asyncio
import resource
import socket
import time
from dataclasses import dataclass, field

from aiohttp import web

from oneiro.serving.access import Handler

MAX_OPEN_FILES = 16384
SECONDS_TO_SPEAK = 10.0
"""For a new connection to send the head of its first request."""
# A connection that has only just arrived is not closed for the next one.
SECONDS_SAFE = 0.5
SECONDS_BETWEEN_TRIES = 0.005


def connection_limit() -> int:
    """Half of the open files, after raising their limit. Simulators and records need the rest."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, MAX_OPEN_FILES)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        except (ValueError, OSError):  # macOS allows fewer than its hard limit says.
            return soft // 2
    return wanted // 2


@dataclass
class _Connection:
    link: socket.socket
    transport: asyncio.Transport | None = None
    has_spoken: bool = False
    request: web.Request | None = None
    idle_since: float = field(default_factory=time.monotonic)

    @property
    def is_busy(self) -> bool:
        """A request whose body is still on its way does not count, as that may never come."""
        return self.request is not None and self.request.content.is_eof()


class Connections:
    """At the limit, an idle connection is closed for each new one: silent ones first."""

    def __init__(self) -> None:
        self._limit = connection_limit()
        self._open: dict[object, _Connection] = {}

    @web.middleware
    async def track(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if (connection := self._open.get(request.protocol)) is None:
            return await handler(request)
        connection.has_spoken, connection.request = True, request
        try:
            return await handler(request)
        finally:
            connection.request, connection.idle_since = None, time.monotonic()

    async def accept(self, listener: socket.socket, server: web.Server) -> None:
        """Until it is cancelled."""
        listener.setblocking(False)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._close_silent())
            while True:
                try:
                    await self._accept_one(listener, server)
                except OSError:  # Something else has used up the files, or the client has left.
                    self._close_idlest()
                    await asyncio.sleep(SECONDS_BETWEEN_TRIES)

    async def _accept_one(self, listener: socket.socket, server: web.Server) -> None:
        loop = asyncio.get_running_loop()
        link, _ = await loop.sock_accept(listener)
        try:
            while len(self._open) >= self._limit and not self._close_idlest():
                await asyncio.sleep(SECONDS_BETWEEN_TRIES)
            protocol = server()
            connection = self._open[protocol] = _Connection(link)
            connection.transport, _ = await loop.connect_accepted_socket(lambda: protocol, link)
        except BaseException:
            link.close()
            raise

    def _close_idlest(self) -> bool:
        """Returns whether there is room now."""
        if self._forget_closed():
            return True
        idle = [key for key, connection in self._open.items() if not connection.is_busy]
        if not idle:
            return False
        key = min(idle, key=lambda key: (self._open[key].has_spoken, self._open[key].idle_since))
        if time.monotonic() - self._open[key].idle_since < SECONDS_SAFE:
            return False
        self._close(key)
        return True

    async def _close_silent(self) -> None:
        while True:
            await asyncio.sleep(1)
            self._forget_closed()
            latest = time.monotonic() - SECONDS_TO_SPEAK
            for key, connection in list(self._open.items()):
                if not connection.has_spoken and connection.idle_since < latest:
                    self._close(key)

    def _close(self, key: object) -> None:
        if transport := self._open.pop(key).transport:
            transport.abort()  # `close` would wait for the client to read what is unsent.

    def _forget_closed(self) -> bool:
        closed = [key for key, connection in self._open.items() if connection.link.fileno() < 0]
        for key in closed:
            del self._open[key]
        return bool(closed)
