"""`--help`, which fits one screen, and `--help-all`."""

from __future__ import annotations

import ast
import inspect
import re
import textwrap
import typing
from dataclasses import MISSING, is_dataclass
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import ModuleType, NoneType
from typing import Any, Literal

from oneiro.cli.flags import Flag, sections_of

WIDTH, INDENT = 100, 26
METAVARS = {int: "N", float: "X", str: "TEXT", Path: "PATH", bool: "{True,False}"}


def describe_command(name: str, purpose: str, module: ModuleType, everything: bool) -> str:
    sections = sections_of(module)
    flags = [flag for section in sections.values() for flag in section]
    needed = [flag for flag in flags if flag.positional or flag.default is MISSING]
    needed.sort(key=lambda flag: not flag.positional)
    synopsis = " ".join(["usage: oneiro", name, *map(usage, needed), "[OPTIONS]"])
    lines = [synopsis, "", f"{purpose}."]
    if everything or not hasattr(module, "ESSENTIAL"):
        for heading, section in sections.items():
            lines += ["", f"{heading}:"]
            optional = [flag for flag in section if flag not in needed]
            for flag in needed + optional if heading == "options" else optional:
                lines += _entry(flag, docstring(flag), [flag.default])
        return "\n".join([*lines, *getattr(module, "NOTES", ())])
    lines.append("")
    short_help: dict[str, str] = getattr(module, "SHORT_HELP", {})
    for key in (*(flag.key for flag in needed), *module.ESSENTIAL, "json"):
        alike = [flag for flag in flags if flag.key == key]  # Each method may have a default.
        sentence = re.split(r"(?<=\.) (?=[A-Z`])", docstring(alike[0]))[0]
        lines += _entry(alike[0], short_help.get(key, sentence), [flag.default for flag in alike])
    return "\n".join([*lines, "", f"`oneiro {name} --help-all` describes every option in full."])


def usage(flag: Flag) -> str:
    if not flag.positional:
        spellings = ", ".join(flag.spellings)
        return spellings if flag.type is bool else f"{spellings} {_metavar(flag.type)}"
    name = flag.key.upper() + ("..." if typing.get_origin(flag.type) is tuple else "")
    return name if flag.default is MISSING else f"[{name}]"


def _metavar(hint: Any) -> str:
    origin, members = typing.get_origin(hint), typing.get_args(hint)
    if origin is Literal:
        return "{" + ",".join(map(str, members)) + "}"
    if origin in (tuple, dict):
        return " ".join(_metavar(member) for member in members if member is not ...) + "..."
    return _metavar(members[0]) if NoneType in members else METAVARS[hint]


def shown_default(default: Any) -> str:
    """As it would be typed, or nothing for a flag that is off or unset."""
    if default is False or default in (MISSING, None, (), {}, ""):
        return ""
    return " ".join(map(str, default)) if isinstance(default, tuple) else str(default)


def _entry(flag: Flag, text: str, defaults: list[Any]) -> list[str]:
    if shown := list(filter(None, map(shown_default, defaults))):
        text += f" (default: {' or '.join(dict.fromkeys(shown))})"
    head, lines = f"  {usage(flag)}  ", textwrap.wrap(text, WIDTH - INDENT, break_on_hyphens=False)
    if lines and len(head) <= INDENT:
        head = head.ljust(INDENT) + lines.pop(0)
    return [head.rstrip(), *(" " * INDENT + line for line in lines)]


def docstring(flag: Flag) -> str:
    name = flag.key.rpartition(".")[2]
    texts = (_docstrings(kind).get(name) for kind in flag.owner.__mro__ if is_dataclass(kind))
    return next(filter(None, texts), "")


@cache
def _docstrings(kind: type) -> dict[str, str]:
    """The strings that follow its fields, which Python does not keep."""
    (definition,) = ast.parse(inspect.getsource(kind)).body
    assert isinstance(definition, ast.ClassDef)
    return {
        ast.unparse(field.target): " ".join(ast.literal_eval(text.value).split())
        for field, text in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }
