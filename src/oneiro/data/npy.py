"""Reading .npy files without trusting what their headers claim."""

from __future__ import annotations

import math
from pathlib import Path
from tokenize import TokenError
from typing import IO, NamedTuple

import numpy as np

from oneiro.core.errors import OneiroError

# NumPy evaluates a header as a Python literal, and lets the parser's own errors through.
_HEADER_ERRORS = (ValueError, TypeError, IndexError, SyntaxError, TokenError, RecursionError)


class Header(NamedTuple):
    shape: tuple[int, ...]
    by_columns: bool
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def read_header(file: IO[bytes]) -> Header:
    """Leaves `file` at the array's content. Raises `ValueError`."""
    npy = np.lib.format
    try:
        old = npy.read_magic(file) == (1, 0)
        header = Header(*(npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(file))
    except _HEADER_ERRORS:
        raise ValueError("it does not begin as a .npy file") from None
    if not all(type(side) is int and 0 <= side < 2**31 for side in header.shape):
        raise ValueError(f"it claims the shape {header.shape!s:.60}")
    return header


def read_plain_header(file: IO[bytes], size: int) -> Header:
    """Of an array that is not pickled, and that the file's `size` in bytes has room for."""
    header = read_header(file)
    if header.dtype.hasobject:
        raise ValueError("it is pickled")
    if file.tell() + header.nbytes > size:
        raise ValueError("it is cut short")
    return header


def map_numbers(path: Path, remedy: str) -> np.ndarray:
    """Only the header is read, so that an array of any size can be checked first."""
    if not path.is_file():
        raise OneiroError(f"{path} is missing. {remedy}")
    try:
        with path.open("rb") as file:
            shape, by_columns, dtype = read_plain_header(file, path.stat().st_size)
            if dtype.kind not in "fiu":
                raise OneiroError(f"{path} holds {dtype!s:.60}, not numbers. {remedy}")
            return np.memmap(file, dtype, "r", file.tell(), shape, "F" if by_columns else "C")
    except ValueError as error:
        raise OneiroError(f"{path} is not a whole, plain .npy array: {error}. {remedy}") from None


def as_float32(values: np.ndarray) -> np.ndarray:
    """A copy, in which a number that is too large has become infinite. Check it afterwards."""
    with np.errstate(over="ignore", invalid="ignore"):
        return np.array(values, np.float32)


def first_non_finite(rows: np.ndarray) -> int | None:
    """Of [T, D], the first row that holds NaN or infinity."""
    return next(iter(np.flatnonzero(~np.isfinite(rows).all(axis=1)).tolist()), None)
