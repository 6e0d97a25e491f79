"""The one error that users are meant to read."""

from __future__ import annotations

import math
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager


class OneiroError(Exception):
    """A problem that the user can fix. The message names its cause and the remedy."""


class NothingToLearnError(OneiroError):
    """The episodes, real or imagined, all end alike."""


class SettingError(OneiroError):
    """A value is out of range. The message begins with its key, so a table's name can go first."""


def install_advice(extra: str) -> str:
    """Names this interpreter: another's pip has no Oneiro, and would look for the name on PyPI."""
    if extra in ("lerobot", "smolvla") and sys.version_info < (3, 12):  # pip would install nothing.
        return (
            "LeRobot needs Python 3.12 or later. Make an environment with that, and in Oneiro's "
            f"checkout run `pip install '.[{extra}]'`."
        )
    return f"Run `{shlex.quote(sys.executable)} -m pip install 'oneiro[{extra}]'`."


@contextmanager
def needing_extra(purpose: str, package: str, extra: str) -> Iterator[None]:
    """Around the import of a package that the plain install lacks."""
    try:
        yield
    except ImportError as error:
        raise OneiroError(
            f"{purpose} needs {package} ({error!s:.200}). {install_advice(extra)}"
        ) from None


def require_range(owner: object, *fields: str, low: float, high: float = math.inf) -> None:
    """For a settings dataclass's `__post_init__`, as are the next two. The range has its ends."""
    allowed = f"at least {low:g}" if high == math.inf else f"from {low:g} to {high:.10g}"
    _require_numbers(owner, fields, lambda number: low <= number <= high, allowed)


def require_positive(owner: object, *fields: str) -> None:
    _require_numbers(owner, fields, lambda number: number > 0, "above 0")


def require_seed(owner: object, *fields: str) -> None:
    require_range(owner, *fields, low=0, high=2**32 - 1)


def _require_numbers(
    owner: object, fields: Iterable[str], is_allowed: Callable[[float], bool], allowed: str
) -> None:
    """Each field holds a number, a tuple of them, or None, which passes."""
    for field in fields:
        value = getattr(owner, field)
        for number in value if isinstance(value, tuple) else [value]:
            if number is not None and not (math.isfinite(number) and is_allowed(number)):
                verb = "holds" if isinstance(value, tuple) else "is"
                raise SettingError(f"{field} {verb} {number}, but must be {allowed}.")
