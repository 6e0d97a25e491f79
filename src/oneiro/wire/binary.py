"""Our own encoding: JSON for the structure, and each array's raw bytes after it.

    "ONR" version(1)  JSON's length (uint32, little-endian)  JSON  arrays, each at a multiple of 8

In the JSON an array is its dtype and shape, as in `{"__array__": "<f4 8 7"}`, and the bytes follow
in the same order. As in any JSON, tuples become lists, NumPy's scalars numbers, and keys text.
"""

from __future__ import annotations

import json
import struct
from functools import lru_cache
from typing import Any

import numpy as np

from oneiro.wire.arrays import MessageError, byte_count, number_type, plain_scalar

CONTENT_TYPE = "application/x-oneiro"
VERSION = 1

_MAGIC = b"ONR"
_PREFIX = struct.Struct("<3sBI")
_ALIGNMENT = 8
_LONGEST_NAME = 128
_ARRAY = "__array__"


def encode(value: Any) -> bytes:
    return b"".join(encode_parts(value))


def encode_parts(value: Any) -> list[bytes | memoryview]:
    """The pieces of the message. They share memory with the arrays in `value`."""
    arrays: list[bytes | memoryview] = []

    def describe(item: Any) -> Any:
        if isinstance(item, np.ndarray):
            name, padding = _name_of(item.dtype, item.shape)
            if item.size:
                arrays.append(np.ascontiguousarray(item).data.cast("B"))
            if padding:
                arrays.append(padding)
            return {_ARRAY: name}
        return plain_scalar(item)

    text = json.JSONEncoder(default=describe, separators=(",", ":")).encode(value).encode()
    text += b" " * (-len(text) % _ALIGNMENT)
    return [_PREFIX.pack(_MAGIC, VERSION, len(text)) + text, *arrays]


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
        dtype, shape, size = _layout_of(str(table[_ARRAY]))
        start, position = position, position + size + -size % _ALIGNMENT
        if position > len(whole):
            raise MessageError(f"The message is too short for an array of shape {list(shape)}.")
        return np.ndarray(shape, dtype, whole, start)

    try:
        value = json.JSONDecoder(object_hook=restore).decode(
            str(whole[_PREFIX.size : position], "utf-8")
        )
    except (ValueError, RecursionError):
        raise MessageError("The message's structure is damaged.") from None
    if position != len(whole):
        raise MessageError(f"The message describes {position} bytes, but has {len(whole)}.")
    return value


# The same few arrays travel at every step, and checking one takes longer than sending it.
@lru_cache(maxsize=256)
def _name_of(dtype: np.dtype, shape: tuple[int, ...]) -> tuple[str, bytes]:
    padding = bytes(-byte_count(dtype.str, shape) % _ALIGNMENT)
    return " ".join([dtype.str, *map(str, shape)]), padding


@lru_cache(maxsize=256)
def _layout_of(name: str) -> tuple[np.dtype, tuple[int, ...], int]:
    if len(name) > _LONGEST_NAME:
        raise MessageError(f"An array's dtype and shape are {name!r:.60}, which is too long.")
    dtype, *sides = name.split(" ")
    shape: Any = tuple(int(side) if side.isdecimal() else side for side in sides)
    return number_type(dtype), shape, byte_count(dtype, shape)
