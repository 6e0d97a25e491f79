"""Where a residual's base is. Only the command line can name a server, never a stored file."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from oneiro.core.errors import OneiroError
from oneiro.core.factories import FACTORY_NAME
from oneiro.core.residual import BaseRecord
from oneiro.wire.urls import is_url

_NAMED: ContextVar[str | None] = ContextVar("base", default=None)


@contextmanager
def naming_base(name: str | None) -> Iterator[None]:
    """Around a command, with its `--base`."""
    token = _NAMED.set(name)
    try:
        yield
    finally:
        _NAMED.reset(token)


def named_base() -> str | None:
    return _NAMED.get()


def recorded_place(base: BaseRecord, owner: Path) -> str | None:
    """None if it is gone, or was behind a server."""
    if is_url(base.policy):
        return None
    if FACTORY_NAME.fullmatch(base.policy):
        return base.policy
    place = (owner / base.policy).absolute()  # So that it cannot pass for a Hugging Face id.
    return str(place) if place.is_dir() else None


def missing_base(base: BaseRecord, owner: Path) -> OneiroError:
    if is_url(base.policy):
        return OneiroError(
            f"The base policy of {owner} was served at {base.policy}, and Oneiro contacts only "
            "what the command line names. Pass --base with that server's URL."
        )
    return OneiroError(
        f"The base policy of {owner} was in {owner / base.policy}, which is gone. Restore it, or "
        "pass --base with its new place."
    )
