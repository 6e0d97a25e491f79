"""RPent's encoding: JSON, in which an array is a table with its bytes in base64."""

from __future__ import annotations

import base64
import json
from typing import Any

import numpy as np

from oneiro.wire.arrays import MessageError, array_over, bytes_of, plain_scalar

CONTENT_TYPE = "application/json"

_ARRAY = "__ndarray__"


def encode(value: Any) -> bytes:
    return json.dumps(value, default=_describe).encode()


def decode(message: bytes | bytearray) -> Any:
    """A bare NaN is read, since RPent writes it. Whoever uses a number checks it."""
    try:
        return json.loads(message, object_hook=_restore)
    except (ValueError, RecursionError) as error:
        raise MessageError(f"The message is not JSON ({error!s:.80}).") from None


def from_base64(text: Any, what: str) -> bytes:
    try:
        return base64.b64decode(text, validate=True)
    except (ValueError, TypeError):
        raise MessageError(f"The data of {what} is not base64.") from None


def _describe(item: Any) -> Any:
    if not isinstance(item, np.ndarray):
        return plain_scalar(item)
    native = item.astype(item.dtype.newbyteorder("="), copy=False)  # A name has no byte order.
    # With any further key, RPent's client would not take the table for an array.
    data = base64.b64encode(bytes_of(native)).decode()
    return {_ARRAY: data, "dtype": native.dtype.name, "shape": native.shape}


def _restore(table: dict[str, Any]) -> Any:
    if _ARRAY not in table:
        return table
    data = bytearray(from_base64(table[_ARRAY], "an array"))
    return array_over(data, table.get("dtype"), table.get("shape"))
