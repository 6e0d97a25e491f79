"""`oneiro.run` without the event loop, whose turns would cost more than all else in a quick step.

An HTTP upgrade, which has passed the guard, hands the connection to a thread of its session.
"""

from __future__ import annotations

import select
import socket
import threading
from contextlib import suppress
from typing import Any

from aiohttp import web

from oneiro.core.errors import OneiroError
from oneiro.core.monitor import Monitor
from oneiro.envs.channel import Channel
from oneiro.serving.access import refusal
from oneiro.serving.env.executor import SessionExecutor
from oneiro.serving.env.own_table import OwnTable
from oneiro.serving.rpc import failure_of
from oneiro.serving.sessions import Call, Sessions
from oneiro.wire.arrays import MessageError
from oneiro.wire.calls import SESSION_HEADER, UPGRADE

ACCEPTED = f"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: {UPGRADE}\r\n\r\n"


class Streams:
    def __init__(
        self, sessions: Sessions[SessionExecutor], table: OwnTable, monitor: Monitor
    ) -> None:
        self._sessions, self._table, self._monitor = sessions, table, monitor

    async def handle(self, request: web.Request) -> web.Response:
        session_id, transport = request.headers.get(SESSION_HEADER), request.transport
        if request.headers.get("Upgrade") != UPGRADE or not session_id or transport is None:
            return refusal(426, f"Send 'Upgrade: {UPGRADE}' and a {SESSION_HEADER} header.")
        try:
            with self._sessions.visit(Call(session_id)) as executor:
                link = transport.get_extra_info("socket").dup()
                executor.attach(link)
            self._sessions.tie(session_id, _StreamLink(link))
        except OneiroError as error:
            return refusal(404, str(error))
        transport.abort()  # It closes only aiohttp's copy of the socket.
        arguments = link, session_id, request.client_max_size
        threading.Thread(target=self._serve, args=arguments, daemon=True).start()
        return web.Response(status=101)  # Never sent.

    def _serve(self, link: socket.socket, session_id: str, max_bytes: int) -> None:
        with link, suppress(EOFError, OSError):
            link.setblocking(True)
            link.sendall(ACCEPTED.encode())
            channel, hung_up = Channel(link, max_bytes), _HangUp(link)
            try:
                while True:
                    request = channel.receive()
                    hung_up.clear()
                    channel.send(self._answer(Call(session_id, hung_up), request))
            except MessageError as error:  # Where the next message begins may be unknown.
                channel.send(failure_of(error, self._monitor))

    def _answer(self, call: Call, request: Any) -> dict[str, Any]:
        try:
            if not isinstance(request, list) or len(request) != 3:
                raise MessageError("A stream's message is [actions, cameras, record].")
            with self._sessions.visit(call) as executor:
                result = executor.work_here(
                    call, lambda session: self._table.run(session, *request)
                )
            return {"ok": True, "result": result}
        except Exception as error:
            return failure_of(error, self._monitor)


class _StreamLink:
    """Asked from the event loop, since the stream's own thread may be stuck in a step."""

    def __init__(self, link: socket.socket) -> None:
        self._link = link

    def is_closing(self) -> bool:
        try:
            return not self._link.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except OSError as error:
            return not isinstance(error, BlockingIOError)


class _HangUp(threading.Event):
    """A cancellation that a hang-up sets too. A client sends nothing else during its call."""

    def __init__(self, link: socket.socket) -> None:
        super().__init__()
        self._incoming = select.poll()
        self._incoming.register(link, select.POLLIN)

    def is_set(self) -> bool:
        return super().is_set() or bool(self._incoming.poll(0))
