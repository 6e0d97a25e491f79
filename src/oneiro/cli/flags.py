"""A command's flags, which are the fields of its dataclasses, and reading them."""

from __future__ import annotations

import dataclasses
import typing
from collections.abc import Iterator, Sequence
from dataclasses import MISSING, dataclass
from types import ModuleType
from typing import Any, Required, TypedDict

import tyro
from tyro.conf import FlagConversionOff, FlagCreatePairsOff, Positional


@dataclass(frozen=True, kw_only=True)
class Printing:
    json: FlagCreatePairsOff[bool] = False
    """Print the result as one JSON object. Progress goes to stderr."""


@dataclass(frozen=True)
class Flag:
    key: str
    """As a keyword argument, such as `grpo.group_size`."""
    hint: Any
    default: Any
    owner: type

    @property
    def markers(self) -> tuple[Any, ...]:
        return getattr(self.hint, "__metadata__", ())

    @property
    def type(self) -> Any:
        return typing.get_args(self.hint)[0] if self.markers else self.hint

    @property
    def positional(self) -> bool:
        return Positional in self.markers

    @property
    def spellings(self) -> list[str]:
        """A switch has a second one, which turns it off."""
        table, dot, name = self.key.replace("_", "-").rpartition(".")
        negated = [f"--{table}{dot}no-{name}"] if self.hint is bool else []
        return [f"--{table}{dot}{name}", *negated]


def flags_of(kind: type, prefix: str = "", defaults: object = None) -> Iterator[Flag]:
    hints = typing.get_type_hints(kind, include_extras=True)
    for field in dataclasses.fields(kind):
        hint, key = hints[field.name], prefix + field.name
        default = field.default if field.default_factory is MISSING else field.default_factory()
        default = getattr(defaults, field.name, default)
        members = hint, *typing.get_args(hint)  # A table may be optional.
        tables = [one for one in members if isinstance(one, type) and dataclasses.is_dataclass(one)]
        if tables:
            yield from flags_of(tables[0], f"{key}.", default)
        elif dict[str, Any] not in members:  # Those are tables of other commands' settings.
            yield Flag(key, hint, default, kind)


def sections_of(module: ModuleType) -> dict[str, list[Flag]]:
    """The flags of a command under their headings, its own first."""
    own = {flag.key: flag for kind in (module.Args, Printing) for flag in flags_of(kind)}
    sections = {"options": list(own.values())}
    for heading, kind in getattr(module, "SETTINGS", {}).items():
        sections.setdefault(heading, []).extend(flags_of(kind))
    return sections


def accepted_flags(module: ModuleType, words: Sequence[str]) -> dict[str, Flag]:
    """With those of the tables that `words` mention. All tables together have hundreds."""
    flags = [flag for section in sections_of(module).values() for flag in section]
    for name, kind in getattr(module, "TABLES", {}).items():
        if any(word.startswith(f"--{name}.") for word in words):
            flags += (
                dataclasses.replace(flag, default=None) for flag in flags_of(kind, f"{name}.")
            )
    accepted: dict[str, Flag] = {}
    for flag in flags:
        accepted.setdefault(flag.key, flag)
    return accepted


def parse_flags(name: str, module: ModuleType, words: Sequence[str]) -> dict[str, Any]:
    """Only the flags that were given, so that a recipe or a resumed run can set the others."""
    hints: dict[str, Any] = {}
    switches: dict[str, str] = {}
    for key, flag in accepted_flags(module, words).items():
        several = flag.positional and typing.get_origin(flag.type) is tuple  # It may be empty.
        hints[key] = Required[flag.hint] if several or flag.default is MISSING else flag.hint
        if typing.get_origin(flag.type) is dict:  # tyro can omit one only if it may be None.
            hints[key] |= None
        if flag.type is bool:  # tyro wants a value for one that has no default.
            for spelling, value in zip(flag.spellings, (True, False), strict=False):
                switches[spelling] = f"{flag.spellings[0]}={value}"
    words = [switches.get(word.replace("_", "-"), word) for word in words]
    schema = TypedDict("Flags", hints, total=False)  # type: ignore[misc]
    return dict(tyro.cli(schema, args=words, prog=f"oneiro {name}", config=(FlagConversionOff,)))
