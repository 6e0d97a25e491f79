"""What surrounds every command, whether Python or the command line called it."""

from __future__ import annotations

import difflib
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from typing import TYPE_CHECKING, Any, TypeVar

from oneiro.api.claims import claimed
from oneiro.api.failures import explained_failures
from oneiro.api.terminal import Terminal
from oneiro.config.resolve import Table, override_table
from oneiro.core.errors import OneiroError
from oneiro.core.monitor import SILENT, Monitor
from oneiro.core.records import from_plain, to_plain
from oneiro.policies.plugins.naming import naming_plugins
from oneiro.policies.residual.naming import naming_base

if TYPE_CHECKING:
    from oneiro.training.ranks import Ranks

T = TypeVar("T")


@contextmanager
def command(kind: type[T], given: Table, *settings: type) -> Iterator[tuple[T, Table]]:
    """Splits the arguments `given` into the options `kind`, checked, and a table of overrides.

    The overrides are keys of the dataclasses `settings`, which a recipe or a resumed run may set.
    Meanwhile the output folder is claimed, and only code and servers that `given` names are used.
    """
    table = override_table(kind, plain_arguments(given))
    known = [name for one in (kind, *settings) for name in _names(one)]
    for name in table:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            remedy = f"Did you mean '{close[0]}'?" if close else "--help-all lists the options."
            raise OneiroError(f"unknown key '{name:.60}'. {remedy}")
    words = [word for flag, value in _leaves(table) for word in (flag, str(value))]
    options = from_plain(kind, {name: table.pop(name) for name in _names(kind) if name in table})
    with (
        explained_failures(),
        _own_torch_state(),
        naming_plugins(words, getattr(options, "plugin", None)),
        naming_base(getattr(options, "base", None)),
        claimed(getattr(options, "out", None)),
    ):
        yield options, table


@contextmanager
def on_every_rank(device: str) -> Iterator[tuple[Ranks, Monitor]]:
    """Under torchrun only the first rank prints, and the others exit at the end of the block."""
    from oneiro.training.ranks import joined_ranks

    with joined_ranks(device) as ranks:
        yield ranks, Terminal() if ranks.leads else SILENT
    if not ranks.leads:
        raise SystemExit(0)


def require_flags_of(kind: type, overrides: Table, whose: str) -> None:
    """For a command whose settings depend on the kind of world model."""
    refuse_flags({key: value for key, value in overrides.items() if key not in _names(kind)}, whose)


def refuse_flags(given: Table, whose: str) -> None:
    if flags := [flag for flag, _ in _leaves(given)]:
        raise OneiroError(f"{flags[0]} is not a flag of {whose}. Leave it out.")


def with_several(name: str, positional: tuple[Any, ...], options: Table) -> Table:
    """Several values may be given one by one, in a list, or by keyword."""
    values: list[Any] = []
    for value in (*positional, options.get(name, ())):
        values += value if isinstance(value, (list, tuple)) else [value]
    return options | {name: values}


def stated(**arguments: Any) -> Table:
    """Those that are not None, so that the others are left to a recipe or a resumed run."""
    return {name: value for name, value in arguments.items() if value is not None}


@contextmanager
def _own_torch_state() -> Iterator[None]:
    """A command seeds torch and takes gradients, whatever the calling program has set."""
    if (torch := sys.modules.get("torch")) is None:  # Then the program has set nothing.
        yield
        return
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(gpus), torch.inference_mode(False), torch.enable_grad():
        yield


def _names(kind: type) -> list[str]:
    return [field.name for field in fields(kind)]


def plain_arguments(value: Any) -> Any:
    """As a recipe would give it. `~` is expanded, as a shell would have done."""
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    value = value.tolist() if hasattr(value, "tolist") else value  # A NumPy number or array.
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.device):
        return str(value)
    if isinstance(value, Mapping):
        return {key: plain_arguments(item) for key, item in value.items()}
    if isinstance(value, (list, tuple, range)):
        return [plain_arguments(item) for item in value]
    return os.path.expanduser(value) if isinstance(value, str) else to_plain(value)


def _leaves(table: Table, prefix: str = "--") -> Iterator[tuple[str, Any]]:
    """Each value with its flag."""
    for key, value in table.items():
        flag = prefix + key.replace("_", "-")
        if isinstance(value, dict):
            yield from _leaves(value, f"{flag}.")
        else:
            yield from ((flag, item) for item in (value if isinstance(value, list) else [value]))
