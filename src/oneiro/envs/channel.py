"""Messages with their length in front: to a simulator's process, and on a server's stream."""

from __future__ import annotations

import socket
import struct
from contextlib import suppress
from typing import Any

from oneiro.wire import binary
from oneiro.wire.arrays import MAX_MESSAGE_BYTES, MIB, MessageError, keep_freed_memory

_LENGTH = struct.Struct("<Q")
_MOST_PARTS = 512
SEND_BUFFER_BYTES = 2 * MIB


class Channel:
    """Raises `EOFError` or `OSError` once the other side has gone."""

    def __init__(self, connection: socket.socket, max_received: int = MAX_MESSAGE_BYTES) -> None:
        self.connection, self._max_received = connection, max_received

    def send(self, message: Any) -> None:
        parts = binary.encode_parts(message)
        length = _within_limit(sum(map(len, parts)))
        parts.insert(0, _LENGTH.pack(length))
        # In one call where it fits, so that the other side wakes once.
        sent = self.connection.sendmsg(parts[:_MOST_PARTS])
        if sent == _LENGTH.size + length:
            return
        for part in parts:
            if sent < len(part):
                self.connection.sendall(memoryview(part)[sent:])
            sent = max(0, sent - len(part))

    def receive(self) -> Any:
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return binary.decode(self._read(_within_limit(length, self._max_received)))

    def _read(self, length: int) -> bytearray:
        content = bytearray(length)
        unfilled = memoryview(content)
        while unfilled:
            if not (count := self.connection.recv_into(unfilled)):
                raise EOFError
            unfilled = unfilled[count:]
        return content


def ready_for_frames(connection: socket.socket) -> socket.socket:
    """For the simulator's end: by default one step's frames do not fit, and go in several turns."""
    keep_freed_memory()
    with suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER_BYTES)
    return connection


def _within_limit(length: int, limit: int = MAX_MESSAGE_BYTES) -> int:
    if length > limit:
        raise MessageError(
            f"A message of {length // MIB} MiB is over the limit of {limit // MIB} MiB. "
            "Use shorter chunks or smaller frames."
        )
    return length
