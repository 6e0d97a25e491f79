"""Repeated POSTs to one URL over one connection.

`http.client` only connects: its header parser alone would take a third of what a served step may
cost. Requests are HTTP/1.0, so that no reply comes in chunks.
"""

from __future__ import annotations

import http.client
import re
import socket
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import NamedTuple

from oneiro.wire.arrays import MAX_MESSAGE_BYTES, MIB, MessageError
from oneiro.wire.urls import split_url

SECONDS_TO_CONNECT, SECONDS_BETWEEN_POLLS = 10.0, 0.02
MAX_HEAD_BYTES = 16384

_STATUS = re.compile(rb"http/1\.[01] (\d{3})")
_LENGTH = re.compile(rb"\r\ncontent-length:[ \t]*(\d{1,18})")
_TYPE = re.compile(rb"\r\ncontent-type:[ \t]*([\w/.+-]+)")


class Response(NamedTuple):
    status: int
    content_type: str
    body: bytearray


class Connection:
    """For one thread at a time, except `close`. Raises `OSError` or `MessageError`."""

    def __init__(self, url: str, path: str, headers: Mapping[str, str]) -> None:
        self._url = split_url(url, "http", "https")
        fields = {"Host": self._url.netloc, "Connection": "keep-alive", **headers}
        lines = [f"POST {self._url.path.rstrip('/')}{path} HTTP/1.0"]
        lines += [f"{name}: {value}" for name, value in fields.items()]
        self._head = "\r\n".join([*lines, "Content-Length: "]).encode()
        self._socket: socket.socket | None = None
        self._in_use = threading.Lock()

    def post(self, body: bytes, seconds: float, poll: Callable[[], None] | None = None) -> Response:
        """`poll` is called many times a second until the reply begins."""
        with self._in_use:
            try:
                link = self._connected()
                link.settimeout(seconds)
                link.sendall(b"%b%d\r\n\r\n%b" % (self._head, len(body), body))
                return self._receive(link, _first_bytes(link, seconds, poll))
            except BaseException:
                self._drop()  # Hanging up also stops the call on our servers.
                raise

    def close(self) -> None:
        if (link := self._socket) is not None:
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)
        if self._in_use.acquire(blocking=False):  # Otherwise that call now fails, and drops it.
            self._drop()
            self._in_use.release()

    def _connected(self) -> socket.socket:
        if self._socket is not None and not _is_quiet(self._socket):
            self._drop()  # The server hung up while we were idle.
        if self._socket is None:
            secure = self._url.scheme == "https"
            kind = http.client.HTTPSConnection if secure else http.client.HTTPConnection
            opener = kind(self._url.netloc, timeout=SECONDS_TO_CONNECT)
            opener.connect()
            self._socket = opener.sock
        assert self._socket is not None
        return self._socket

    def _receive(self, link: socket.socket, received: bytes) -> Response:
        while b"\r\n\r\n" not in received:
            more = link.recv(MAX_HEAD_BYTES) if 0 < len(received) <= MAX_HEAD_BYTES else b""
            if not more:
                raise MessageError("it hung up, or does not speak HTTP")
            received += more
        head, _, begun = received.partition(b"\r\n\r\n")
        head = head.lower()
        if not (status := _STATUS.match(head)):
            raise MessageError("it does not speak HTTP")
        length, kind = _LENGTH.search(head), _TYPE.search(head)
        body = _read_exactly(link, begun, int(length[1])) if length else _read_all(link, begun)
        if not length or b"\r\nconnection: keep-alive" not in head:
            self._drop()
        return Response(int(status[1]), kind[1].decode() if kind else "", body)

    def _drop(self) -> None:
        link, self._socket = self._socket, None
        if link is not None:
            link.close()


def upgraded(url: str, path: str, headers: Mapping[str, str]) -> socket.socket | None:
    """A connection that has left HTTP. None if that fails, as it does behind most proxies."""
    parts = split_url(url, "http", "https")
    if parts.scheme == "https":
        return None
    opener = http.client.HTTPConnection(parts.netloc, timeout=SECONDS_TO_CONNECT)
    with closing(opener), suppress(OSError, http.client.HTTPException):
        opener.request(
            "GET", parts.path.rstrip("/") + path, None, {"Connection": "Upgrade", **headers}
        )
        if opener.getresponse().status == 101 and opener.sock is not None:
            link: socket.socket = opener.sock.dup()
            return link
    return None


def _is_quiet(link: socket.socket) -> bool:
    try:
        link.setblocking(False)
        socket.socket.recv(link, 1, socket.MSG_PEEK)  # Beneath TLS, if there is any.
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _first_bytes(link: socket.socket, seconds: float, poll: Callable[[], None] | None) -> bytes:
    if poll is None:
        return link.recv(MAX_HEAD_BYTES)
    deadline = time.monotonic() + seconds
    link.settimeout(SECONDS_BETWEEN_POLLS)
    while time.monotonic() < deadline:
        with suppress(TimeoutError):
            received = link.recv(MAX_HEAD_BYTES)
            link.settimeout(seconds)
            return received
        poll()
    raise TimeoutError


def _read_exactly(link: socket.socket, begun: bytes, length: int) -> bytearray:
    body = bytearray(_within_limit(length))
    body[: len(begun)] = begun[:length]
    unfilled = memoryview(body)[len(begun) :]
    while unfilled:
        if not (count := link.recv_into(unfilled)):
            raise MessageError("its reply was cut short")
        unfilled = unfilled[count:]
    return body


def _read_all(link: socket.socket, begun: bytes) -> bytearray:
    """RPent's servers state no length, and hang up at the end."""
    body = bytearray(begun)
    while piece := link.recv(MIB):
        body += piece
        _within_limit(len(body))
    return body


def _within_limit(length: int) -> int:
    if length > MAX_MESSAGE_BYTES:
        raise MessageError(f"its reply is over the limit of {MAX_MESSAGE_BYTES // MIB} MiB")
    return length
