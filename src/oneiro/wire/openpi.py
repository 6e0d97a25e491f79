"""openpi's encoding: msgpack, in which arrays and NumPy's scalars are maps with binary keys."""

from __future__ import annotations

from typing import Any

import msgpack
import numpy as np

from oneiro.wire.arrays import MessageError, array_over, bytes_of, number_type, plain_scalar

PROMPT, STATE, ACTIONS = "prompt", "observation/state", "actions"
IMAGES = {
    "main": "observation/image",
    "wrist": "observation/wrist_image",
    "extra": "observation/extra_image",
}
OURS = "oneiro"
"""The key of what only our own server and client tell each other."""


def camera_key(camera: str) -> str:
    return f"observation/{camera}"


def encode(value: Any) -> bytes:
    return bytes(msgpack.packb(value, default=_describe))


def decode(message: bytes) -> Any:
    """Arrays are read-only."""
    try:
        return msgpack.unpackb(message, object_hook=_restore)
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException):
        raise MessageError("The message is not msgpack, or an array in it is damaged.") from None


def _describe(item: Any) -> Any:
    # With text keys, openpi's client would hand the map back as it is, and say nothing.
    if isinstance(item, np.ndarray):
        described = {b"data": bytes_of(item), b"dtype": item.dtype.str, b"shape": item.shape}
        return {b"__ndarray__": True} | described
    return plain_scalar(item)


def _restore(table: dict[Any, Any]) -> Any:
    data, dtype = table.get(b"data"), table.get(b"dtype")
    if b"__ndarray__" in table:
        if not isinstance(data, bytes):
            raise MessageError("An array's data must be raw bytes.")
        return array_over(data, dtype, table.get(b"shape"))
    if b"__npgeneric__" in table:
        return number_type(dtype).type(data) if isinstance(data, (int, float)) else data
    return table
