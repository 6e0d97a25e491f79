"""`module:factory`, the name of a function in the user's own code."""

from __future__ import annotations

import importlib
import re
import sys
from collections.abc import Callable
from typing import Any

from oneiro.core.errors import OneiroError

FACTORY_NAME = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*:[^\W\d]\w*")


def import_factory(name: str, remedy: str) -> Callable[..., Any]:
    """`remedy` is for a module that cannot be found."""
    module, _, function = name.partition(":")
    try:
        factory: Callable[..., Any] | None = getattr(
            importlib.import_module(module), function, None
        )
    except ModuleNotFoundError as error:
        if module.endswith(".py") and error.name == module:
            remedy = f"Name the module without .py, as in {module[:-3]}:{function}."
        raise OneiroError(
            f"{name} cannot be imported by {sys.executable}: {error}. {remedy}"
        ) from None
    if not callable(factory):
        raise OneiroError(f"The module {module} has no function '{function}'. Check the name.")
    return factory
