"""Writes commands.md from the flags and the shipped recipes: python docs/reference.py"""

from __future__ import annotations

import json
import re
import tomllib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import MISSING
from pathlib import Path
from types import ModuleType
from typing import Any

from oneiro.cli.commands import COMMANDS, find_command
from oneiro.cli.flags import Flag, flags_of, sections_of
from oneiro.cli.help import docstring, shown_default, usage
from oneiro.config.recipes import SHIPPED

PAGE = Path(__file__).with_name("commands.md")
# A flag that at least this many commands take in the same way is described once.
SHARED_BY = 3
RECIPE_FOLDERS = {
    "improve": "improve",
    "train": "train",
    "fit world": "world",
    "distill": "distill",
}

# The command whose settings each table of `improve` holds.
TABLE_COMMANDS = {
    "demonstrations": "collect",
    "baseline": "fit policy",
    "eval": "eval",
    "final": "eval",
    "collect": "collect",
    "clone": "fit policy",
    "fit": "fit world",
    "keyframes": "keyframes",
    "audit": "audit",
    "distill": "distill",
    "train": "train",
}

INTRODUCTION = """\
<!-- Written by `python docs/reference.py`. Edit the code's docstrings, and run that again. -->

# Commands and settings

This page lists every command, flag and shipped recipe. `oneiro COMMAND --help` shows a command's
main flags, and `--help-all` shows them all. For tab completion in bash, put
`eval "$(oneiro --completion bash)"` in `~/.bashrc`.

With `--json`, a command prints one JSON object on stdout, in which rates are fractions from 0 to 1.
A mistake exits non-zero, with a message that names the cause and the remedy.
"""
TABLES = """\
Its recipe also has these tables, without the inputs and seeds that a round chooses itself. Each
key is a flag too, as in `--eval.episodes 200`. The tables `[fit]`, `[distill]` and `[train]` may
name one of their command's recipes as `extends`.
"""
RECIPES = """\
## Recipes

A recipe is a TOML file of settings. Its keys are the flags' names, so `--grpo.group-size 8` is
`group_size = 8` in the table `[grpo]`. Flags override the recipe, which overrides the defaults.
`extends` names one or more recipes to build on, paths count from the recipe's folder, and an
unknown key is an error. You can name one of these shipped recipes in place of a file.
"""
OTHER_DEFAULTS = """\
### Defaults that depend on the model

These replace the defaults above, and a recipe overrides them. Keys under `train` are for that
command, those under `clone` for `fit policy`, and those under `tune` for `fit policy` with
`--init` or `--teacher`. With `--teacher`, a policy of at most 0.5 B weights also takes
`distil_small`. The row `wan` is for a `fit world` that begins from Wan2.2 or another large world
model.
"""

Row = tuple[str, ...]


def row(flag: Flag) -> Row:
    default = "required" if flag.default is MISSING else shown_default(flag.default)
    # Flags become code, so that no renderer turns their dashes into one.
    text = re.sub(r"`([^`]*)`|(?<![\w-])(--[a-z][\w.-]*\w)", r"`\1\2`", docstring(flag))
    return f"`{usage(flag)}`", default, text


def table(header: Row, rows: Iterable[Row]) -> str:
    lines = [header, ("---",) * len(header), *rows]
    cells = ([cell.replace("|", r"\|") for cell in line] for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)


def link(command: str) -> str:
    return f"[`{command}`](#{command.replace(' ', '-')})"


def flag_table(flags: list[Flag]) -> str:
    # A method's settings repeat `--method` with no text of their own.
    described = {flag.key for flag in flags if docstring(flag)}
    rows = [row(flag) for flag in flags if docstring(flag) or flag.key not in described]
    return table(("Flag", "Default", "Meaning"), rows)


def shared_name(flag: Flag) -> str:
    prefix, dot, _ = flag.key.partition(".")
    return f"`--{prefix.replace('_', '-')}.*`" if dot else f"`{flag.spellings[0]}`"


def every_flag(module: ModuleType) -> list[Flag]:
    return [flag for section in sections_of(module).values() for flag in section]


def command_section(name: str, module: ModuleType, shared: set[Row]) -> Iterator[str]:
    flags = every_flag(module)
    names = dict.fromkeys(shared_name(flag) for flag in flags if row(flag) in shared)
    yield f"## `{name}`\n"
    yield f"{COMMANDS[name]}. It takes the [shared flags](#shared-flags) {', '.join(names)}.\n"
    for heading, section in sections_of(module).items():
        if own := [flag for flag in section if row(flag) not in shared]:
            if heading != "options":
                yield f"{heading[0].upper()}{heading[1:]}:\n"
            yield flag_table(sorted(own, key=lambda flag: not flag.positional))


def recipe_tables(module: ModuleType, modules: dict[str, ModuleType]) -> Iterator[str]:
    """The tables of `improve`. Only the keys that no other command describes are listed."""
    rows, further = [], []
    for name, kind in module.TABLES.items():
        command = TABLE_COMMANDS.get(name)
        rows.append((f"`[{name}]`", link(command) if command else "Those below"))
        described = set(map(docstring, every_flag(modules[command]))) if command else set()
        further += [flag for flag in flags_of(kind, f"{name}.") if docstring(flag) not in described]
    yield TABLES
    yield table(("Table", "Settings"), rows)
    yield flag_table(further)


def flattened(settings: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield f"`{prefix}{key} = {json.dumps(value)}`"


def recipes() -> Iterator[str]:
    yield RECIPES
    rows = []
    for command, folder in RECIPE_FOLDERS.items():
        names = sorted(path.stem for path in (SHIPPED / folder).glob("*.toml"))
        links = (f"[`{name}`](../src/oneiro/recipes/{folder}/{name}.toml)" for name in names)
        rows.append((link(command), ", ".join(links)))
    yield table(("Command", "Recipes"), rows)
    yield OTHER_DEFAULTS
    defaults = [
        (f"`{path.stem}`", ", ".join(flattened(tomllib.loads(path.read_text("utf-8")))))
        for path in sorted((SHIPPED / "defaults").glob("*.toml"))
    ]
    yield table(("Model", "Defaults"), defaults)


def page() -> str:
    modules = {name: find_command(name.split())[1] for name in COMMANDS}
    flags = {name: {row(flag): flag for flag in every_flag(modules[name])} for name in COMMANDS}
    uses = Counter(one for rows in flags.values() for one in rows)
    shared = {one: flag for rows in flags.values() for one, flag in rows.items()}
    shared = {one: flag for one, flag in shared.items() if uses[one] >= SHARED_BY}

    index = [(link(name), COMMANDS[name]) for name in COMMANDS]
    parts = [INTRODUCTION, table(("Command", "What it does"), index), "## Shared flags\n"]
    parts.append(flag_table(sorted(shared.values(), key=lambda flag: ("." in flag.key, flag.key))))
    for name, module in modules.items():
        parts += command_section(name, module, set(shared))
        if hasattr(module, "TABLES"):
            parts += recipe_tables(module, modules)
    return "\n".join([*parts, *recipes()])


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
