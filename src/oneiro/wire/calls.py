"""Calling a server's methods: `POST /call`, in RPent's JSON or our binary encoding."""

from __future__ import annotations

import secrets
import socket
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from oneiro.core.errors import OneiroError
from oneiro.wire import binary, tagged_json
from oneiro.wire.arrays import MessageError
from oneiro.wire.connection import Connection, Response, upgraded
from oneiro.wire.tokens import authorization

PATH, STREAM_PATH = "/call", "/stream"
UPGRADE, SESSION_HEADER = "oneiro/1", "Oneiro-Session"
SECONDS_TO_CLOSE = 5.0
SIMULATOR_LOST = "simulator_lost"


class RefusalError(OneiroError):
    """The server answered, and what it said is an error."""

    def __init__(self, message: str, code: object = None) -> None:
        super().__init__(message)
        self.code = code


class NoAnswerError(OneiroError):
    """The call may or may not have been carried out."""


class Caller:
    """One connection, for one thread at a time. A call is never repeated: it may have acted."""

    def __init__(self, url: str, *, in_binary: bool, timeout_s: float = 300.0) -> None:
        self.url, self.timeout_s = url, timeout_s
        self.session: str | None = None
        self._encoding = binary if in_binary else tagged_json
        headers = {"Content-Type": self._encoding.CONTENT_TYPE} | authorization()
        self._connection = Connection(url, PATH, headers)

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return self.call_polling(None, method, *args, **kwargs)

    def call_polling(
        self, poll: Callable[[], None] | None, method: str, /, *args: Any, **kwargs: Any
    ) -> Any:
        """`poll` is called many times a second until the reply begins."""
        request = {"method": method, "args": args, "kwargs": kwargs, "session_id": self.session}
        body = self._encoding.encode(request)
        return self.result_of(
            method, lambda: _read(self._connection.post(body, self.timeout_s, poll))
        )

    def result_of(self, method: str, exchange: Callable[[], Any]) -> Any:
        """The result in the reply that `exchange` brings."""
        try:
            reply = exchange()
        except (OSError, EOFError, MessageError) as error:
            reason = "timed out" if isinstance(error, TimeoutError) else f"{error!s:.200}"
            raise NoAnswerError(
                f"{self.url} gave no answer to {method} ({reason or 'it hung up'}). "
                "Check that the server is running at that address, and see its log."
            ) from None
        if not reply["ok"]:
            said = f"{self.url} refused {method}: {reply.get('error')!s:.2000}"
            raise RefusalError(said, reply.get("code"))
        return reply.get("result")

    def open_session(self) -> None:
        """Repeating it is harmless, and opens the session again if it has expired."""
        self.session = self.session or f"rpc_{secrets.token_hex(16)}"
        self.call("session.register")

    def open_stream(self) -> socket.socket | None:
        """The session's quicker way to send chunks, where there is one."""
        headers = {"Upgrade": UPGRADE, SESSION_HEADER: str(self.session)} | authorization()
        return upgraded(self.url, STREAM_PATH, headers)

    def call_aside(self, method: str, /, *args: Any, **kwargs: Any) -> None:
        """From any thread, over a second connection. A failure is ignored."""
        aside = Caller(self.url, in_binary=self._encoding is binary, timeout_s=SECONDS_TO_CLOSE)
        aside.session = self.session
        with closing(aside), suppress(OneiroError):
            aside.call(method, *args, **kwargs)

    def close(self) -> None:
        """From any thread. A call under way fails, and the session stays open for a later one."""
        self._connection.close()


def _read(response: Response) -> dict[str, Any]:
    reply = None
    if response.content_type == binary.CONTENT_TYPE:
        reply = binary.decode(response.body)
    else:
        with suppress(MessageError):
            reply = tagged_json.decode(response.body)
    if not isinstance(reply, dict) or "ok" not in reply:
        raise MessageError(f"its reply, of status {response.status}, is in another protocol")
    return reply
