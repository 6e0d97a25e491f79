"""Checking the values in a message before anything acts on them."""

from __future__ import annotations

from typing import Any

import numpy as np

from oneiro.core.interfaces import Scene
from oneiro.core.parsing import printable
from oneiro.core.spec import FLOAT32_MAX, MAX_FRAME_SIDE
from oneiro.wire.arrays import MessageError

MAX_TEXT = 4096


def numbers(value: Any, name: str, *shape: int | None) -> np.ndarray:
    """Finite floats from an array or nested lists. A side of None may be anything above 0.

    They keep fp32 or fp64 as they came, since rounding an action would change an episode.
    """
    wanted = f"[{', '.join('any' if side is None else str(side) for side in shape)}]"
    # NumPy would give every entry the width of the longest text among them.
    array = value if isinstance(value, np.ndarray) else _from_lists(value, len(shape))
    if array is None or array.dtype.kind not in "iuf":
        raise MessageError(f"'{name}' must be an array of numbers with the shape {wanted}.")
    if array.ndim != len(shape) or not all(
        side == need if need is not None else side > 0
        for side, need in zip(array.shape, shape, strict=True)
    ):
        raise MessageError(f"'{name}' has the shape {list(array.shape)}, but must have {wanted}.")
    array = array.astype(np.float32 if array.dtype == np.float32 else np.float64)
    if not (np.abs(array) <= FLOAT32_MAX).all():
        raise MessageError(f"'{name}' holds NaN or infinity. Send finite numbers.")
    return array


def picture(value: Any, name: str) -> np.ndarray:
    """[H, W, 3] uint8"""
    if not (
        isinstance(value, np.ndarray)
        and (value.dtype, value.ndim, value.shape[-1:]) == (np.uint8, 3, (3,))
        and all(1 <= side <= MAX_FRAME_SIDE for side in value.shape)
    ):
        raise MessageError(
            f"'{name}' is {_brief(value)}, but must be uint8 with the shape [height, width, 3] "
            f"and at most {MAX_FRAME_SIDE} pixels on a side."
        )
    return value


def whole_number(value: Any, name: str, low: int, high: int) -> int:
    is_whole = isinstance(value, (int, np.integer)) and not isinstance(value, bool)
    if not (is_whole and low <= value <= high):
        raise MessageError(
            f"'{name}' is {_brief(value)}, but must be a whole number from {low} to {high}."
        )
    return int(value)


def flag(value: Any, name: str) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise MessageError(f"'{name}' is {_brief(value)}, but must be true or false.")
    return bool(value)


def text(value: Any, name: str) -> str:
    if not isinstance(value, str) or len(value) > MAX_TEXT:
        raise MessageError(
            f"'{name}' is {_brief(value)}, but must be text of at most {MAX_TEXT} characters."
        )
    return printable(value)


def table(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise MessageError(f"'{name}' is {_brief(value)}, but must be a map.")
    return value


def entry(holder: dict[str, Any], key: str) -> Any:
    if key not in holder:
        keys = ", ".join(map(str, holder)) or "nothing"
        raise MessageError(f"The message lacks '{key}'. It has: {keys:.300}.")
    return holder[key]


def scene_numbers(value: Any, name: str) -> Scene:
    if not isinstance(value, list) or len(value) != 2:
        raise MessageError(f"'{name}' is {_brief(value)}, but must be [seed, number].")
    return Scene(*(whole_number(part, name, 0, 2**32 - 1) for part in value))


def _from_lists(value: Any, axes: int) -> np.ndarray | None:
    def numeric(item: Any, depth: int) -> bool:
        if isinstance(item, list):
            return depth <= axes and all(numeric(part, depth + 1) for part in item)
        return isinstance(item, (int, float, np.number, np.ndarray)) and type(item) is not bool

    try:
        return np.array(value) if numeric(value, 0) else None
    except ValueError:  # The lists are ragged.
        return None


def _brief(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype} with the shape {list(value.shape)}"
    return f"a {type(value).__name__}" if isinstance(value, (list, dict)) else f"{value!r:.40}"
