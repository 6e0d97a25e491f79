"""Turn parsed JSON, TOML or keyword arguments into typed dataclasses, strictly.

This is the one way in which settings and stored files are validated. `from_plain` checks keys and
types against the fields, and each dataclass checks its own values in `__post_init__`.
"""

from __future__ import annotations

import dataclasses
import difflib
import types
import typing
from pathlib import Path
from typing import Any, Literal, TypeVar

from oneiro.core.errors import OneiroError, SettingError

T = TypeVar("T")

NOT_RECORDED = "<not recorded>"
"""In a migrated document, a value that its release did not store. It matches any other."""


def to_plain(value: Any) -> Any:
    """The JSON form of a dataclass, or of any value that holds dataclasses."""
    if dataclasses.is_dataclass(value):
        return {f.name: to_plain(getattr(value, f.name)) for f in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: to_plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [to_plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value


def from_plain(kind: type[T], value: Any, source: object = None) -> T:
    """Build `kind` from plain data. Errors name `source` and the key at fault."""
    try:
        return typing.cast(T, _convert(kind, value, ""))
    except OneiroError as error:
        raise OneiroError(f"{source}: {error}" if source else str(error)) from None


def from_known(kind: type[T], table: Any, source: object) -> T:
    """The same for another's file, which holds more than we read: other keys are passed over."""
    return from_plain(kind, with_known_keys(kind, table), source)


def with_known_keys(kind: Any, table: Any) -> Any:
    """Without the keys that the dataclass `kind` lacks. Anything but a table is left as it is."""
    if not isinstance(table, dict):
        return table
    names = [field.name for field in dataclasses.fields(kind)]
    return {name: table[name] for name in names if name in table}


def differences(old: dict[str, Any], new: dict[str, Any], prefix: str = "") -> list[str]:
    """One phrase for each key whose value differs, such as `seed: 1 against 2`."""
    phrases = []
    for key in sorted(old.keys() | new.keys()):
        before, after = old.get(key), new.get(key)
        if isinstance(before, dict | None) and isinstance(after, dict | None):
            phrases += differences(before or {}, after or {}, f"{prefix}{key}.")
        elif before not in (after, NOT_RECORDED):
            phrases.append(f"{prefix}{key}: {before} against {after}")
    return phrases


def _convert(kind: Any, value: Any, key: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return value
    if origin in (typing.Union, types.UnionType):  # Only `X | None` is supported.
        return None if value is None else _convert(arguments[0], value, key)
    if dataclasses.is_dataclass(kind):
        return _convert_table(kind, _expect(value, dict, "a table", key), key)
    if origin is Literal:
        for choice in arguments:
            if value == choice or (isinstance(value, str) and value.casefold() == choice):
                return choice
        raise OneiroError(f"'{key}' is {value!r:.60}, but must be one of {list(arguments)}.")
    if origin is tuple:  # Only `tuple[X, ...]` is supported.
        items = _expect(value, (list, tuple), "a list", key)
        return tuple(
            _convert(arguments[0], item, f"{key}[{place}]" if isinstance(item, dict) else key)
            for place, item in enumerate(items)
        )
    if origin is dict:
        table = _expect(value, dict, "a table", key)
        return {name: _convert(arguments[1], item, f"{key}.{name}") for name, item in table.items()}
    accepted, description = _SCALARS[kind]
    if kind is int and type(value) is float and value.is_integer():  # As 1e4, or pandas's 3.0.
        value = int(value)
    if type(value) is int and value.bit_length() > 64:  # No array or float could hold it.
        raise OneiroError(f"'{key}' has more than 64 bits. Give a smaller number.")
    return kind(_expect(value, accepted, description, key))


_SCALARS: dict[type, tuple[Any, str]] = {
    bool: (bool, "true or false"),
    int: (int, "a whole number"),
    float: ((int, float), "a number"),
    str: (str, "text"),
    Path: (str, "a path"),
}


def _expect(value: Any, accepted: Any, description: str, key: str) -> Any:
    # Python counts True as an int; a settings file should not.
    if not isinstance(value, accepted) or (isinstance(value, bool) and accepted is not bool):
        raise OneiroError(f"'{key or 'the file'}' is {value!r:.60}, but must be {description}.")
    return value


def _convert_table(kind: Any, table: dict[str, Any], key: str) -> Any:
    prefix = f"{key}." if key else ""
    fields = {field.name: field for field in dataclasses.fields(kind)}
    for name in table:
        if name not in fields:
            close = difflib.get_close_matches(name, fields, n=1)
            remedy = f"Did you mean '{close[0]}'?" if close else f"Use: {', '.join(fields)}."
            raise OneiroError(f"unknown key '{prefix}{name:.60}'. {remedy}")
    for name, field in fields.items():
        has_default = (field.default, field.default_factory) != (dataclasses.MISSING,) * 2
        if name not in table and not has_default:
            raise OneiroError(f"the key '{prefix}{name}' is missing.")
    hints = typing.get_type_hints(kind)
    values = {name: _convert(hints[name], item, prefix + name) for name, item in table.items()}
    try:
        return kind(**values)
    except SettingError as error:
        raise OneiroError(f"{prefix}{error}") from None
