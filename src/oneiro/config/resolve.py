"""The one order in which settings are resolved, for the command line and for Python alike."""

from __future__ import annotations

import dataclasses
import types
import typing
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from oneiro.config.recipes import merged, read_recipe
from oneiro.core.migrations import require_resumable
from oneiro.core.records import from_plain, to_plain

T = TypeVar("T")
Table = dict[str, Any]


def resolve_settings(
    kind: type[T],
    command: str,
    *,
    recipe: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    stored: Table | None = None,
    pinned: Table | None = None,
    defaults: Callable[[Table], Table] | None = None,
) -> T:
    """The dataclass `kind`, checked. Each of these layers overrides those before it:

    1. The defaults of its fields.
    2. What `defaults` returns, such as an architecture's. It is given the layers below, merged
       but not yet checked, since they name the policy or the world model.
    3. The `stored` settings of a run that is being resumed.
    4. The `recipe`: a file, or one shipped for `command`. A release may retune a shipped one, so
       the stored settings that are `pinned` override that.
    5. The `overrides`, which are flags or keyword arguments. A key may be dotted, as `grpo.rate`.
    """
    source: object = "The stored run"
    table = stored or {}
    require_resumable(table, "The run")
    if recipe:
        source, from_recipe = read_recipe(str(recipe), command, pinned)
        table = merged(table, from_recipe)
    given = override_table(kind, overrides or {})
    under = merged(_default_tables(kind), defaults(merged(table, given)) if defaults else {})
    if table:  # By itself first, so that an error names the file only if that is at fault.
        from_plain(kind, merged(under, table), source)
    return from_plain(kind, merged(merged(under, table), given))


def override_table(kind: Any, overrides: Mapping[str, Any]) -> Table:
    """Keyword arguments as a recipe would give them. One value may stand for a list of one."""
    hints = typing.get_type_hints(kind) if dataclasses.is_dataclass(kind) else {}
    table: Table = {}
    for key, given in overrides.items():
        name, dot, inner = str(key).replace("-", "_").partition(".")
        value = {inner: given} if dot else to_plain(given)
        if hasattr(value, "tolist"):  # A NumPy number or array.
            value = value.tolist()
        if isinstance(value, dict):
            value = override_table(hints.get(name), value)
        elif _takes_a_list(hints.get(name)) and not isinstance(value, list | None):
            value = [value]
        table = merged(table, {name: value})
    return table


def _takes_a_list(hint: Any) -> bool:
    choices = typing.get_args(hint) if isinstance(hint, types.UnionType) else (hint,)
    return all(typing.get_origin(one) is tuple for one in choices if one is not types.NoneType)


def _default_tables(kind: Any) -> Table:
    """A table that gives only some keys takes the others from its field's default."""
    defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    return {name: to_plain(own) for name, own in defaults.items() if dataclasses.is_dataclass(own)}
