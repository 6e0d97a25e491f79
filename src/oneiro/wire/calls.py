"""Calling a server's methods: `POST /call`, in RPent's JSON or our binary encoding."""

from __future__ import annotations

import http.client
import secrets
import selectors
import socket
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from oneiro.core.errors import OneiroError
from oneiro.wire import binary, tagged_json
from oneiro.wire.arrays import MAX_MESSAGE_BYTES, MIB, MessageError
from oneiro.wire.tokens import authorization
from oneiro.wire.urls import split_url

PATH = "/call"
SECONDS_TO_CONNECT = 10.0
SECONDS_TO_CLOSE = 5.0
SECONDS_BETWEEN_POLLS = 0.02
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
        parts = split_url(url, "http", "https")
        kind = (
            http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        )
        self.url, self.timeout_s = url, timeout_s
        self.session: str | None = None
        self._connection = kind(parts.netloc, timeout=SECONDS_TO_CONNECT)
        self._calling = threading.Lock()
        self._path = parts.path.rstrip("/") + PATH
        self._encoding = binary if in_binary else tagged_json
        self._headers = {"Content-Type": self._encoding.CONTENT_TYPE} | authorization()

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        return self.call_polling(None, method, *args, **kwargs)

    def call_polling(
        self, poll: Callable[[], None] | None, method: str, /, *args: Any, **kwargs: Any
    ) -> Any:
        """`poll` is called many times a second until the reply begins."""
        request = {"method": method, "args": args, "kwargs": kwargs, "session_id": self.session}
        body = self._encoding.encode(request)
        try:
            with self._calling:
                reply = self._exchange(body, poll)
        except BaseException as error:
            self._connection.close()  # Hanging up also stops the call on our servers.
            if not isinstance(error, (OSError, http.client.HTTPException, MessageError)):
                raise
            late = isinstance(error, TimeoutError)
            raise NoAnswerError(
                f"{self.url} gave no answer to {method} "
                f"({'timed out' if late else f'{error!s:.200}'}). "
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

    def call_aside(self, method: str, /, *args: Any, **kwargs: Any) -> None:
        """From any thread, over a second connection. A failure is ignored."""
        aside = Caller(self.url, in_binary=self._encoding is binary, timeout_s=SECONDS_TO_CLOSE)
        aside.session = self.session
        with closing(aside), suppress(OneiroError):
            aside.call(method, *args, **kwargs)

    def close(self) -> None:
        """From any thread. A call under way fails, and the session stays open for a later one."""
        if (connected := self._connection.sock) is not None:
            with suppress(OSError):
                connected.shutdown(socket.SHUT_RDWR)
        if self._calling.acquire(blocking=False):  # Otherwise that call closes it.
            self._connection.close()
            self._calling.release()

    def _exchange(self, body: bytes, poll: Callable[[], None] | None) -> dict[str, Any]:
        self._connect()
        self._connection.request("POST", self._path, body, self._headers)
        deadline = time.monotonic() + self.timeout_s
        while poll and not self._readable(SECONDS_BETWEEN_POLLS):
            poll()
            if time.monotonic() > deadline:
                raise TimeoutError
        with self._connection.getresponse() as response:
            content = _read_bounded(response)
            is_binary = response.getheader("Content-Type") == binary.CONTENT_TYPE
        try:
            reply = (binary if is_binary else tagged_json).decode(content)
        except MessageError:
            if is_binary:
                raise
            reply = None
        if not isinstance(reply, dict) or "ok" not in reply:
            raise MessageError(f"its reply, of status {response.status}, is in another protocol")
        return reply

    def _connect(self) -> None:
        if self._connection.sock is not None and self._readable(0):
            self._connection.close()  # The server hung up while we were idle.
        if self._connection.sock is None:
            self._connection.connect()
        self._connection.sock.settimeout(self.timeout_s)

    def _readable(self, seconds: float) -> bool:
        with selectors.DefaultSelector() as selector:
            selector.register(self._connection.sock, selectors.EVENT_READ)
            return bool(selector.select(seconds))


def _read_bounded(response: http.client.HTTPResponse) -> bytearray:
    too_long = MessageError(f"its reply is over the limit of {MAX_MESSAGE_BYTES // MIB} MiB")
    if response.length is None:  # RPent's servers state no length, and hang up at the end.
        content = bytearray()
        while piece := response.read(MIB):
            content += piece
            if len(content) > MAX_MESSAGE_BYTES:
                raise too_long
        return content
    if response.length > MAX_MESSAGE_BYTES:
        raise too_long
    content = bytearray(response.length)
    if response.readinto(content) != len(content):
        raise MessageError("its reply was cut short")
    return content
