"""Our own encoding: JSON for the structure, and each array's raw bytes after it.

    "ONR" version(1)  JSON's length (uint32, little-endian)  JSON  arrays, each at a multiple of 8

In the JSON an array is `{"__array__": [dtype, shape]}`, and the bytes follow in the same order.
As in any JSON, tuples become lists, NumPy's scalars plain numbers, and keys text.
"""

from __future__ import annotations

import json
import struct
from typing import Any

import numpy as np

from oneiro.wire.arrays import MessageError, array_over, byte_count, bytes_of

CONTENT_TYPE = "application/x-oneiro"
VERSION = 1

_MAGIC = b"ONR"
_PREFIX = struct.Struct("<3sBI")
_ALIGNMENT = 8
_ARRAY = "__array__"


def encode(value: Any) -> bytes:
    return b"".join(encode_parts(value))


def encode_parts(value: Any) -> list[bytes | memoryview]:
    """The pieces of the message. They share memory with the arrays in `value`."""
    arrays: list[bytes | memoryview] = []

    def describe(item: Any) -> Any:
        if isinstance(item, np.generic):
            return item.item()
        if not isinstance(item, np.ndarray):
            raise MessageError(f"A message cannot hold a {type(item).__name__}.")
        data = bytes_of(item)
        arrays.extend((data, bytes(-len(data) % _ALIGNMENT)))
        return {_ARRAY: [item.dtype.str, item.shape]}

    text = json.dumps(value, default=describe, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _ALIGNMENT)
    return [_PREFIX.pack(_MAGIC, VERSION, len(text)) + text, *filter(len, arrays)]


def decode(message: bytes | bytearray | memoryview) -> Any:
    """Arrays are views of `message`: pass a bytearray for arrays that can be written to."""
    whole = memoryview(message)
    if len(whole) < _PREFIX.size or whole[: len(_MAGIC)] != _MAGIC:
        raise MessageError("The message is not in Oneiro's binary encoding.")
    _, version, text_length = _PREFIX.unpack_from(whole)
    if version != VERSION:
        raise MessageError(
            f"The message has version {version} of Oneiro's encoding, and this is {VERSION}. "
            "Install the same Oneiro on both sides."
        )
    position = _PREFIX.size + text_length

    def restore(table: dict[str, Any]) -> Any:
        nonlocal position
        if _ARRAY not in table:
            return table
        dtype, shape = table[_ARRAY]
        start, size = position, byte_count(dtype, shape)
        position += size + -size % _ALIGNMENT
        return array_over(whole[start : start + size], dtype, shape)

    try:
        value = json.loads(bytes(whole[_PREFIX.size : position]), object_hook=restore)
    except (ValueError, TypeError, RecursionError):
        raise MessageError("The message's structure is damaged.") from None
    if position != len(whole):
        raise MessageError(f"The message describes {position} bytes, but has {len(whole)}.")
    return value
