"""What every encoding asks of an array, and the limits on a message."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np

from oneiro.core.errors import OneiroError

MIB = 2**20
MAX_MESSAGE_BYTES = 1024 * MIB
"""Of a reply, or a message between our own processes. Servers take far less in a request."""
MAX_AXES = 8

# NumPy also parses records, objects and dates from a type's name, so names are screened first.
_NUMBER_TYPE = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|[<>|=]?(b1|[iu][1248]|f[248])")


class MessageError(OneiroError):
    """A message that cannot be written or read."""


def number_type(name: object) -> np.dtype:
    if not isinstance(name, str) or not _NUMBER_TYPE.fullmatch(name):
        raise MessageError(
            f"An array has the dtype {name!r:.40}. Send booleans, integers or floats."
        )
    return np.dtype(name)


def byte_count(dtype: object, shape: object) -> int:
    """The size of an array that a message describes, once the description is known to be sound."""
    if not (
        isinstance(shape, (list, tuple))
        and len(shape) <= MAX_AXES
        and all(type(side) is int and side >= 0 for side in shape)
        # An empty array takes no bytes, but whoever walks its other axes would never finish.
        and math.prod(max(side, 1) for side in shape) <= MAX_MESSAGE_BYTES
    ):
        raise MessageError(
            f"An array has the shape {shape!r:.60}. Give at most {MAX_AXES} whole numbers from 0 "
            f"up, with a product of at most {MAX_MESSAGE_BYTES}."
        )
    return math.prod(shape) * number_type(dtype).itemsize


def array_over(data: bytes | bytearray | memoryview, dtype: object, shape: Any) -> np.ndarray:
    """A view of `data`, which can be written to only if `data` can."""
    if (needed := byte_count(dtype, shape)) != len(data):
        raise MessageError(
            f"An array of {dtype} with shape {list(shape)} takes {needed} bytes, "
            f"but came with {len(data)}."
        )
    return np.frombuffer(data, number_type(dtype)).reshape(shape)


def bytes_of(array: np.ndarray) -> memoryview:
    """In C order, and without a copy where the array already lies so."""
    number_type(array.dtype.str)
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def plain_scalar(item: Any) -> Any:
    """For what is neither an array nor one of an encoding's own types."""
    if isinstance(item, np.generic):
        return item.item()
    raise MessageError(f"A message cannot hold a {type(item).__name__}.")


def keep_freed_memory() -> None:
    """For a process that handles frames at every step.

    glibc hands freed memory back to the kernel, and each step then pays for fresh pages. It keeps
    twice the largest block that it has ever freed, so one large block is freed here, untouched.
    """
    np.empty(2 * MIB, np.uint8)
