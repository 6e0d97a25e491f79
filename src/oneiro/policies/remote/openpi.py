"""A policy behind openpi's WebSocket. Each episode has a connection of its own."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from socket import SHUT_RDWR
from typing import Any

import numpy as np
from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.sync.client import connect

from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Scene
from oneiro.core.spec import Spec
from oneiro.policies.pictures import letterboxed
from oneiro.policies.remote.link import EARLIER, SECONDS_TO_ANSWER, PolicyInput, read_description
from oneiro.wire import openpi, values
from oneiro.wire.arrays import MIB
from oneiro.wire.roles import camera_roles
from oneiro.wire.tokens import TOKEN_VARIABLE, authorization

SIDE = 224
MAX_REPLY_BYTES = 16 * MIB
SECONDS_TO_GREET, SECONDS_TO_CLOSE = 15.0, 1.0


class OpenpiLink:
    history: Sequence[int] = (0,)
    usual_chunk = 5

    def __init__(self, url: str) -> None:
        self._url = url
        with closing(_Socket(url, SECONDS_TO_GREET)) as socket:
            ours = socket.greeting.get(openpi.OURS)
        self.description = None if ours is None else read_description(ours, url)

    def usual_cameras(self, offered: Spec) -> Sequence[str]:
        roles = camera_roles(offered.cameras)
        return [roles[role] for role in ("main", "wrist") if role in roles]

    def begin(self, spec: Spec, scene: Scene) -> _Session:
        # openpi's server greets nobody while its policy is at work.
        socket = _Socket(self._url, SECONDS_TO_ANSWER)
        return _Session(socket, spec, scene if self.description else None)


class _Session:
    """`scene` is given only for our own server, which then draws that scene's noise."""

    def __init__(self, socket: _Socket, spec: Spec, scene: Scene | None) -> None:
        self._socket, self._spec, self._scene = socket, spec, scene

    def ask(self, inputs: PolicyInput) -> np.ndarray:
        actions = values.entry(self._socket.exchange(self._request(inputs)), openpi.ACTIONS)
        return values.numbers(actions, openpi.ACTIONS, None, self._spec.action.size)

    def _request(self, inputs: PolicyInput) -> dict[str, Any]:
        views = dict(zip(self._spec.cameras, inputs.frames[-1], strict=True))
        request: dict[str, Any] = {openpi.PROMPT: inputs.instruction}
        if inputs.state is not None:
            request[openpi.STATE] = inputs.state
        if self._scene is None:
            for role, camera in camera_roles(self._spec.cameras).items():
                request[openpi.IMAGES[role]] = letterboxed(views[camera], SIDE, SIDE)
        else:
            request |= {openpi.camera_key(camera): view for camera, view in views.items()}
            request[openpi.OURS] = {"scene": list(self._scene)}
        if inputs.earlier is not None:
            request[EARLIER] = [self._request(moment) for moment in inputs.earlier]
        return request

    def close(self) -> None:
        self._socket.close()


class _Socket:
    def __init__(self, url: str, seconds: float) -> None:
        self._url, self._seconds, self._unanswered = url, seconds, False
        with self._explaining(), ExitStack() as opened:
            connecting = connect(
                url,
                additional_headers=authorization("Api-Key"),
                compression=None,
                proxy=None,
                max_size=MAX_REPLY_BYTES,
                open_timeout=seconds,
                close_timeout=SECONDS_TO_CLOSE,
                ping_interval=None,  # openpi's server answers no ping while its policy is at work.
            )
            self._connection = opened.enter_context(connecting)
            self.greeting = self._receive()
            self._opened = opened.pop_all()

    def close(self) -> None:
        if self._unanswered:  # A polite close would wait for a server that may have stalled.
            with suppress(OSError):
                self._connection.socket.shutdown(SHUT_RDWR)
        self._opened.close()

    def exchange(self, request: dict[str, Any]) -> dict[str, Any]:
        with self._explaining():
            self._unanswered = True
            self._connection.send(openpi.encode(request))
            reply = self._receive()
            self._unanswered = False
            return reply

    def _receive(self) -> dict[str, Any]:
        message = self._connection.recv(self._seconds)
        if isinstance(message, str):  # openpi's server sends a whole traceback.
            raise OneiroError(
                f"{self._url} refused: {message.strip().rpartition(chr(10))[2]:.1000}"
            )
        return values.table(openpi.decode(message), "the reply")

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError, WebSocketException) as error:
            if isinstance(error, InvalidStatus) and error.response.status_code == 401:
                raise OneiroError(f"{self._url} needs its token. Set {TOKEN_VARIABLE}.") from None
            raise OneiroError(
                f"{self._url} gave no answer ({error!s:.200}). "
                "Check that a policy server is running at that address, and see its log."
            ) from None
