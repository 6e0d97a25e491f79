"""What may be imported, run or contacted: only what the command line names.

Runs, recipes and policies' folders name such things too, and those may have come from anyone.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain, pairwise
from pathlib import Path

from oneiro.core.errors import OneiroError

INTERPRETER_FLAGS = "--python", "--simulator.python"

_WORDS: ContextVar[tuple[str, ...] | None] = ContextVar("words", default=None)


@contextmanager
def naming(words: Sequence[str]) -> Iterator[None]:
    """Around a command, with its words as they were typed."""
    parts = (word.split("=", 1) if word.startswith("--") else [word] for word in words)
    token = _WORDS.set(tuple(chain.from_iterable(parts)))
    try:
        yield
    finally:
        _WORDS.reset(token)


def is_named(name: str | Path) -> bool:
    """A path is an interpreter's."""
    words = _WORDS.get() or ()
    if isinstance(name, Path):
        # Any file can be made executable, so naming it for another purpose is not enough.
        given = (value for flag, value in pairwise(words) if flag in INTERPRETER_FLAGS)
        return os.path.abspath(name) in map(os.path.abspath, given)
    return name in words


def require_named(name: str | Path, doing: str, flags: str) -> None:
    """Outside a command, `name` is the calling program's own."""
    if _WORDS.get() is not None and not is_named(name):
        raise OneiroError(
            f"A recipe or a stored run would have Oneiro {doing} {name}, and only the command line "
            f"can ask for that. If you trust it, name it there too, as {flags}."
        )
