"""`POST /call`: from a request to one entry of a fixed method table, and back."""

from __future__ import annotations

import asyncio
import inspect
import traceback
from collections.abc import Awaitable, Callable, Mapping
from functools import lru_cache
from types import ModuleType
from typing import Any

from aiohttp import web

from oneiro.core.errors import OneiroError
from oneiro.core.monitor import Monitor
from oneiro.envs.handle import SimulatorLostError
from oneiro.serving.sessions import Call, Sessions
from oneiro.wire import binary, calls, tagged_json, values
from oneiro.wire.arrays import MIB, MessageError

SECONDS_TO_SEND = 60.0

Method = Callable[..., Awaitable[Any]]
"""Takes the `Call`, and then the request's arguments."""


def public_message(error: Exception, monitor: Monitor) -> str:
    """What a client may be told. Anything more, such as a traceback, goes to the server's log."""
    if not isinstance(error, OneiroError):
        monitor.warn("".join(traceback.format_exception(error)))
        return f"The server failed with {type(error).__name__}. Its log has the details."
    if isinstance(error, SimulatorLostError):
        monitor.warn(str(error))
        return f"{error.reason} Its episode is lost, and a reset starts another simulator."
    return str(error)


def failure_of(error: Exception, monitor: Monitor) -> dict[str, Any]:
    code = {"code": calls.SIMULATOR_LOST} if isinstance(error, SimulatorLostError) else {}
    return {"ok": False, "error": public_message(error, monitor)} | code


class Dispatcher:
    def __init__(
        self, methods: Mapping[str, Method], sessions: Sessions[Any], monitor: Monitor
    ) -> None:
        self._methods, self._sessions, self._monitor = dict(methods), sessions, monitor

    async def handle(self, request: web.Request) -> web.Response:
        """Answers in the encoding that it was asked in."""
        encoding = binary if request.content_type == binary.CONTENT_TYPE else tagged_json
        try:
            arrived = request.content.is_eof()
            body = await (
                request.read() if arrived else asyncio.wait_for(request.read(), SECONDS_TO_SEND)
            )
            name, args, kwargs, call = _open_envelope(encoding.decode(body))
        except web.HTTPRequestEntityTooLarge:
            limit = f"{request.client_max_size // MIB} MiB"
            return _failure(encoding, f"The request is over the limit of {limit}.", 413)
        except (TimeoutError, web.RequestPayloadError, ConnectionError):
            return _failure(encoding, "The request's body did not arrive whole.", 400)
        except MessageError as error:
            return _failure(encoding, str(error), 400)
        call.link = request.transport
        self._sessions.hear(call)
        try:
            result = await self._invoke(name, call, args, kwargs)
            return _reply(encoding, {"ok": True, "result": result})
        except asyncio.CancelledError:  # The client has hung up.
            call.cancelled.set()
            raise
        except Exception as error:
            return _reply(encoding, failure_of(error, self._monitor))

    def _invoke(
        self, name: str, call: Call, args: list[Any], kwargs: dict[str, Any]
    ) -> Awaitable[Any]:
        if name not in self._methods:
            raise MessageError(
                f"There is no method {name!r:.60}. Choose from: {', '.join(self._methods)}."
            )
        _require_fit(name, self._methods[name], len(args), *kwargs)
        return self._methods[name](call, *args, **kwargs)


@lru_cache(maxsize=64)
def _require_fit(name: str, method: Method, positional: int, *keywords: str) -> None:
    signature = inspect.signature(method)
    try:
        signature.bind(*[None] * (1 + positional), **dict.fromkeys(keywords))
    except TypeError as error:
        takes = ", ".join(list(signature.parameters)[1:]) or "no arguments"
        raise MessageError(f"{name}: {error!s:.100}. It takes {takes}.") from None


def _open_envelope(message: Any) -> tuple[str, list[Any], dict[str, Any], Call]:
    envelope = values.table(message, "the request")
    args, session_id = envelope.get("args", []), envelope.get("session_id")
    if not isinstance(args, list):
        raise MessageError("'args' must be a list.")
    return (
        values.text(values.entry(envelope, "method"), "method"),
        args,
        values.table(envelope.get("kwargs", {}), "kwargs"),
        Call(None if session_id is None else values.text(session_id, "session_id")),
    )


def _failure(encoding: ModuleType, message: str, status: int) -> web.Response:
    return _reply(encoding, {"ok": False, "error": message}, status)


def _reply(encoding: ModuleType, content: dict[str, Any], status: int = 200) -> web.Response:
    body = encoding.encode(content)
    return web.Response(body=body, status=status, content_type=encoding.CONTENT_TYPE)
