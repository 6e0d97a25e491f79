"""Which plug-in opens a policy's folder. Only one that the command line names is imported."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from oneiro.core.errors import OneiroError
from oneiro.core.factories import FACTORY_NAME, import_factory
from oneiro.core.naming import is_named, naming

_FLAG: ContextVar[str | None] = ContextVar("flag", default=None)


@contextmanager
def naming_plugins(words: Sequence[str], flag: str | None = None) -> Iterator[None]:
    """Around a command. `words` are as they were typed, and `flag` is its `--plugin`."""
    if flag is not None and not FACTORY_NAME.fullmatch(flag):
        raise OneiroError(f"--plugin is '{flag}', but must be module:factory, such as arm:load.")
    flagged = _FLAG.set(flag)
    try:
        with naming(words):
            yield
    finally:
        _FLAG.reset(flagged)


def flagged_plugin() -> str | None:
    """The one that opens the folders which Oneiro did not write."""
    return _FLAG.get()


def factory_in(policy: Path) -> str | None:
    """Only the last part counts, since recipes and runs put a folder before what they name."""
    return policy.name if FACTORY_NAME.fullmatch(policy.name) and not policy.exists() else None


def named_factory(name: str, policy: Path) -> Callable[..., Any]:
    if not is_named(name):
        raise OneiroError(
            f"{policy} needs the plug-in {name}, and Oneiro imports only what the command line "
            f"names. If you trust that code, add --plugin {name}."
        )
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # Last, so that no file here replaces an installed module.
    return import_factory(name, "Run from the module's folder, or install what is missing.")
