"""Reading pickled NumPy arrays and tensors without running the pickle's code.

Not even NumPy's constructors are called: inert stand-ins take their arguments, and arrays are
then built from plain bytes.
"""

from __future__ import annotations

import io
import pickle
import pickletools
import re
from collections.abc import Callable, Iterator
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


class _Tensor(_Array):
    def __init__(self, storage: tuple[bytes, str], *place: Any) -> None:
        self.state = *storage, *place[:3]

    def plain(self) -> np.ndarray:
        """A view of its storage. NumPy refuses one that would reach outside it."""
        content, code, offset, shape, strides = self.state
        kind = _Type(code).plain()
        steps = [stride * kind.itemsize for stride in strides]
        return np.ndarray(shape, kind, content, offset * kind.itemsize, steps)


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


_ALLOWED_WITH_TENSORS: dict[str, Callable[..., Any]] = _ALLOWED | {
    "torch._utils._rebuild_tensor_v2": _Tensor,
    "collections.OrderedDict": lambda: None,  # A tensor's hooks.
}
_STORAGE_TYPES = {"FloatStorage": "f4", "DoubleStorage": "f8"}

Storages = Callable[[str], bytes]
"""The bytes that `torch.save` put beside its pickle, by their key."""


def stand_ins() -> Iterator[tuple[Callable[..., Any], str]]:
    """For PyTorch's weights-only loader: each stand-in, and a name that it takes the place of."""
    for name, stand_in in _ALLOWED.items():
        if name.startswith("numpy."):
            yield from ((stand_in, name.replace(".core.", core)) for core in (".core.", "._core."))


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, storages: Storages | None) -> None:
        super().__init__(file)
        self._storages = storages

    def persistent_load(self, pid: Any) -> tuple[bytes, str]:
        _, code, key, *_ = pid
        if self._storages is None:
            raise ValueError("it holds a tensor, and only arrays are allowed")
        return self._storages(key), code

    def find_class(self, module: str, name: str) -> Any:
        if self._storages and module == "torch" and name in _STORAGE_TYPES:
            return _STORAGE_TYPES[name]
        allowed = _ALLOWED_WITH_TENSORS if self._storages else _ALLOWED
        stand_in = allowed.get(f"{module.replace('numpy._core', 'numpy.core')}.{name}")
        if stand_in is None:
            raise ValueError(f"it names {module:.60}.{name:.60}, and only arrays are allowed")
        # A fresh wrapper, since a pickle can set attributes on whatever it is handed.
        return lambda *arguments: stand_in(*arguments)


def unpickle(file: io.BytesIO, storages: Storages | None = None) -> Any:
    """From the file's position on. Its arrays stay stand-ins until `plain` is given them.

    With `storages` it may hold tensors of floats, which become arrays.
    """
    begin = file.tell()
    # The unpickler allocates whatever sizes a file states. This pass proves them true first.
    for count, (opcode, argument, _) in enumerate(pickletools.genops(file)):
        if count > MAX_OPCODES or (opcode.name.endswith("PUT") and argument > MAX_OPCODES):  # type: ignore[operator]
            raise ValueError("it holds too many objects")
        if opcode.name == "FRAME" and argument > len(file.getbuffer()):  # type: ignore[operator]
            raise ValueError("it ends early")
    file.seek(begin)
    return _Unpickler(file, storages).load()


def plain(value: Any) -> Any:
    return value.plain() if isinstance(value, _Array) else value
