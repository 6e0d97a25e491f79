"""Checks of what a calling program passes, which no command-line parser has seen."""

from __future__ import annotations

import os
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from oneiro.core.errors import OneiroError

PathLike = str | os.PathLike[str]
Several = PathLike | Sequence[PathLike]


def as_text(value: object, name: str) -> str:
    """A path, an id or a URL. `~` is expanded, as a shell would have done."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text:
        raise OneiroError(f"{name} is {value!r:.80}. Give a string or a path.")
    return os.path.expanduser(text)


def as_integer(value: object, name: str, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise OneiroError(f"{name} is {value!r:.80}. Give a whole number of at least {least}.")
    return int(value)


def as_numbers(value: Any, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """A finite float32 copy, of exactly that shape."""
    remedy = f"Give a NumPy array of finite numbers with the shape {shape}."
    try:
        numbers = np.asarray(value).astype(np.float32)
    except (TypeError, ValueError, RuntimeError) as error:
        raise OneiroError(f"{name} cannot be read ({error!s:.200}). {remedy}") from None
    if numbers.shape != shape:
        raise OneiroError(f"{name} has the shape {numbers.shape}. {remedy}")
    if not np.isfinite(numbers).all():
        raise OneiroError(f"{name} holds NaN or infinity. {remedy}")
    return numbers
