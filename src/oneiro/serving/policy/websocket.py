"""openpi's WebSocket. A connection is a session, as its client marks no episode's end."""

from __future__ import annotations

import secrets
import time
from contextlib import suppress
from typing import Any

from aiohttp import WSCloseCode, WSMsgType, web

from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Scene
from oneiro.core.monitor import Monitor
from oneiro.core.records import to_plain
from oneiro.serving.access import refusal
from oneiro.serving.policy.served import Request
from oneiro.serving.policy.service import PolicyService
from oneiro.serving.rpc import public_message
from oneiro.serving.sessions import Call
from oneiro.wire import openpi, values
from oneiro.wire.roles import camera_roles

SECONDS_TO_CLOSE = 1.0


class OpenpiSocket:
    def __init__(self, service: PolicyService, idle_s: float, monitor: Monitor) -> None:
        self._service, self._idle_s, self._monitor = service, idle_s, monitor
        self._open: set[web.WebSocketResponse] = set()
        cameras = service.served.policy.spec.cameras
        usual = {camera: openpi.IMAGES[role] for role, camera in camera_roles(cameras).items()}
        self._keys = [(openpi.camera_key(camera), usual.get(camera)) for camera in cameras]

    async def handle(self, request: web.Request) -> web.StreamResponse:
        socket = web.WebSocketResponse(
            timeout=SECONDS_TO_CLOSE, compress=False, max_msg_size=request.client_max_size
        )
        if not socket.can_prepare(request):
            return refusal(426, "This is a policy server. Open a WebSocket here, or POST to /call.")
        await socket.prepare(request)
        session_id = f"ws_{secrets.token_hex(16)}"
        self._open.add(socket)
        try:
            await self._service.sessions.make_room(session_id)
            self._service.sessions.register(session_id)
            await self._converse(socket, session_id)
        except ConnectionError:
            pass
        except Exception as error:  # The protocol's one way to refuse: text, and then the end.
            with suppress(ConnectionError):
                await socket.send_str(public_message(error, self._monitor))
                await socket.close(code=WSCloseCode.INTERNAL_ERROR)
        finally:
            self._open.discard(socket)
            if session_id in self._service.sessions:
                await self._service.sessions.close(session_id)
        return socket

    async def close_all(self, _: web.Application) -> None:
        for socket in list(self._open):
            await socket.close(code=WSCloseCode.GOING_AWAY, drain=False)

    async def _converse(self, socket: web.WebSocketResponse, session_id: str) -> None:
        description = {openpi.OURS: to_plain(self._service.served.description)}
        await socket.send_bytes(openpi.encode(description))
        earlier: dict[str, float] = {}
        while True:
            try:
                message = await socket.receive(self._idle_s)
            except TimeoutError:
                raise OneiroError(f"The connection was idle for {self._idle_s:g} s.") from None
            if message.type is WSMsgType.TEXT:
                raise OneiroError("Send each request as binary msgpack, not as text.")
            if message.type is not WSMsgType.BINARY:
                return
            began = time.perf_counter()
            request, scene = self._read(values.table(openpi.decode(message.data), "the request"))
            answer = await self._service.answer(Call(session_id), request, scene=scene)
            timing = {"infer_ms": _ms_since(began), "batch_size": answer.batch} | earlier
            reply = {openpi.ACTIONS: answer.actions, "server_timing": timing}
            await socket.send_bytes(openpi.encode(reply))
            earlier = {"prev_total_ms": _ms_since(began)}

    def _read(self, message: dict[str, Any]) -> tuple[Request, Scene | None]:
        request = self._service.served.read(message, self._moment)
        if openpi.OURS not in message:
            return request, None
        named = values.table(message[openpi.OURS], openpi.OURS).get("scene")
        return request, values.scene_numbers(named, "scene")

    def _moment(self, message: dict[str, Any]) -> Request:
        served, pictures, state = self._service.served, [], None
        for own, usual in self._keys:
            key = own if own in message or not usual else usual
            pictures.append(values.picture(values.entry(message, key), key))
        if size := len(served.policy.spec.state):
            state = values.numbers(values.entry(message, openpi.STATE), openpi.STATE, size)
        prompt = values.text(values.entry(message, openpi.PROMPT), openpi.PROMPT)
        return Request(served.fitted(pictures), state, prompt)


def _ms_since(began: float) -> float:
    return 1000 * (time.perf_counter() - began)
