"""Messages between a simulator's process and its parent."""

from __future__ import annotations

import socket
import struct
from typing import Any

from oneiro.wire import binary
from oneiro.wire.arrays import MAX_MESSAGE_BYTES, MIB, MessageError

_LENGTH = struct.Struct("<Q")


class Channel:
    """Raises `EOFError` or `OSError` once the other side has gone."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection

    def send(self, message: Any) -> None:
        first, *arrays = binary.encode_parts(message)
        length = _within_limit(len(first) + sum(map(len, arrays)))
        for part in (_LENGTH.pack(length) + first, *arrays):
            self.connection.sendall(part)

    def receive(self) -> Any:
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return binary.decode(self._read(_within_limit(length)))

    def _read(self, length: int) -> bytearray:
        content = bytearray(length)
        unfilled = memoryview(content)
        while unfilled:
            if not (count := self.connection.recv_into(unfilled)):
                raise EOFError
            unfilled = unfilled[count:]
        return content


def _within_limit(length: int) -> int:
    if length > MAX_MESSAGE_BYTES:
        raise MessageError(
            f"A simulator's message of {length // MIB} MiB is over the limit of "
            f"{MAX_MESSAGE_BYTES // MIB} MiB. Use shorter chunks or smaller frames."
        )
    return length
