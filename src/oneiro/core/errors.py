"""The one error that users are meant to read."""

from __future__ import annotations

import math
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class OneiroError(Exception):
    """A problem that the user can fix. The message names its cause and the remedy."""


class NothingToLearnError(OneiroError):
    """The episodes, real or imagined, all end alike."""


def install_command(extra: str) -> str:
    """Names this interpreter: another's pip has no Oneiro, and would look for the name on PyPI."""
    return f"{shlex.quote(sys.executable)} -m pip install 'oneiro[{extra}]'"


@contextmanager
def needing_extra(purpose: str, package: str, extra: str) -> Iterator[None]:
    """Around the import of a package that the plain install lacks."""
    try:
        yield
    except ImportError as error:
        raise OneiroError(
            f"{purpose} needs {package} ({error!s:.200}). Run `{install_command(extra)}`."
        ) from None


def require_range(owner: object, *fields: str, low: float, high: float = math.inf) -> None:
    """Refuse numeric settings outside [low, high]. Unset (None) settings pass."""
    for field in fields:
        value = getattr(owner, field)
        if value is not None and not (math.isfinite(value) and low <= value <= high):
            allowed = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:.10g}"
            raise OneiroError(f"{field} is {value}, but must be {allowed}.")


def require_positive(owner: object, *fields: str) -> None:
    """Refuse numeric settings that are not above zero. Unset (None) settings pass."""
    for field in fields:
        value = getattr(owner, field)
        if value is not None and not (math.isfinite(value) and value > 0):
            raise OneiroError(f"{field} is {value}, but must be above 0.")


def require_seed(owner: object, *fields: str) -> None:
    require_range(owner, *fields, low=0, high=2**32 - 1)
