"""Reading pickled NumPy arrays without running the pickle's code.

Not even NumPy's constructors are called: inert stand-ins take their arguments, and arrays are
then built from plain bytes.
"""

from __future__ import annotations

import io
import pickle
import pickletools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

MAX_OPCODES = 2_000_000
PLAIN_TYPE = re.compile(r"[biufSU]\d{1,6}")


class _Type:
    def __init__(self, code: str, *_: object) -> None:
        self.code, self.order = code, "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = state[1]

    def plain(self) -> np.dtype[Any]:
        if not PLAIN_TYPE.fullmatch(self.code):
            raise ValueError(f"it holds an array of the type {self.code!r:.20}")
        return np.dtype((">" if self.order == ">" else "<") + self.code)


class _Array:
    def __init__(self, *_: object) -> None:
        self.state: tuple[Any, ...] = ()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.state = state[-4:]  # Shape, type, whether columns come first, and the content.

    def plain(self) -> np.ndarray:
        shape, kind, by_columns, content = self.state
        return np.frombuffer(content, kind.plain()).reshape(shape, order="F" if by_columns else "C")


def _from_buffer(content: bytes, kind: _Type, shape: tuple[int, ...], order: str) -> _Array:
    array = _Array()
    array.state = shape, kind, order == "F", content
    return array


def _scalar(kind: _Type, content: bytes) -> Any:
    return np.frombuffer(content, kind.plain()).item() if content else ""


def _latin_bytes(text: str, _encoding: str) -> bytes:
    return text.encode("latin-1")


_ALLOWED: dict[str, Callable[..., Any]] = {
    "numpy.ndarray": _Array,
    "numpy.dtype": _Type,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _from_buffer,
    "_codecs.encode": _latin_bytes,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = _ALLOWED.get(f"{module.replace('numpy._core', 'numpy.core')}.{name}")
        if found is None:
            raise ValueError(f"it names {module:.60}.{name:.60}, and only arrays are allowed")
        # A fresh wrapper, since a pickle can set attributes on whatever it is handed.
        return lambda *arguments: found(*arguments)


def unpickle(file: io.BytesIO) -> Any:
    """From the file's position on. Its arrays stay stand-ins until `plain` is given them."""
    begin = file.tell()
    # The unpickler allocates whatever sizes a file states. This pass proves them true first.
    for count, (opcode, argument, _) in enumerate(pickletools.genops(file)):
        if count > MAX_OPCODES or (opcode.name.endswith("PUT") and argument > MAX_OPCODES):  # type: ignore[operator]
            raise ValueError("it holds too many objects")
        if opcode.name == "FRAME" and argument > len(file.getbuffer()):  # type: ignore[operator]
            raise ValueError("it ends early")
    file.seek(begin)
    return _Unpickler(file).load()


def plain(value: Any) -> Any:
    return value.plain() if isinstance(value, _Array) else value
