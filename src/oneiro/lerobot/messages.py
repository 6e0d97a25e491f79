"""Showing a user's mistake under LeRobot's commands, which would print a traceback."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

from oneiro.core.errors import OneiroError


@contextmanager
def exiting_on_error() -> Iterator[None]:
    try:
        yield
    except OneiroError as error:
        message = re.sub(r"--(base|plugin)\b", r"--policy.\1", str(error))
        raise SystemExit(f"error: {message}") from None
