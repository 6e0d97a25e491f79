"""Settings from a TOML recipe."""

from __future__ import annotations

import os.path
import tomllib
from functools import reduce
from pathlib import Path
from typing import Any

from oneiro.core.errors import OneiroError
from oneiro.core.files import read_text
from oneiro.core.hub import is_hub_id
from oneiro.core.naming import require_named
from oneiro.core.parsing import parse_shallow

SHIPPED = Path(__file__).parents[1] / "recipes"
MOST_NESTING = 4
# The tables of `improve` that are themselves recipes, and of which command.
STAGES = {"fit": "world", "distill": "distill", "train": "train"}
# The settings that hold paths, and those of them that may be a Hugging Face id instead.
HUB_KEYS = "policy", "world", "init", "encoder"
PATH_KEYS = *HUB_KEYS, "starts", "cache"


def read_recipe(
    recipe: str, command: str, begun_with: dict[str, Any] | None = None
) -> tuple[Path, dict[str, Any]]:
    """The file and its settings. `recipe` is a path, or the name of one shipped for `command`.

    Its `extends` names other recipes, which it overrides, as each does those before it. A run's
    own settings, `begun_with`, override every shipped recipe, since a release may retune those.
    """
    path = _find(recipe, Path(), command)
    return path, _read(path, command, MOST_NESTING, begun_with)


def _read(
    path: Path, command: str, depth: int, begun_with: dict[str, Any] | None
) -> dict[str, Any]:
    try:
        table = _tidied(parse_shallow(tomllib.loads, read_text(path)))
    except ValueError as error:
        raise OneiroError(f"{path} is not valid TOML: {error}. Correct that line.") from None
    for key, own_command in STAGES.items():
        if command == "improve" and isinstance(table.get(key), dict):
            own_begun_with = (begun_with or {}).get(key)
            table[key] = _extended(table[key], path, own_command, depth, own_begun_with)
    table = _extended(table, path, command, depth, begun_with)
    return merged(table, begun_with) if begun_with and path.is_relative_to(SHIPPED) else table


def _extended(
    table: dict[str, Any], path: Path, command: str, depth: int, begun_with: dict[str, Any] | None
) -> dict[str, Any]:
    table = anchored(table, path.parent)
    given = table.pop("extends", [])
    names = [given] if isinstance(given, str) else given
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise OneiroError(f"{path}: 'extends' must be a recipe's name, or a list of them.")
    if names and not depth:
        raise OneiroError(f"{path} extends itself, or recipes more than {MOST_NESTING} deep.")
    try:
        paths = [_find(name, path.parent, command) for name in names]
    except OneiroError as error:
        raise OneiroError(f"{path}, 'extends': {error}") from None
    under = [_read(other, command, depth - 1, begun_with) for other in paths]
    return reduce(merged, [*under, table])


def architecture_defaults(architecture: str, command: str) -> dict[str, Any]:
    """The settings that take the place of the built-in policy's defaults."""
    path = SHIPPED / "defaults" / f"{architecture}.toml"
    return dict(tomllib.loads(read_text(path)).get(command, {})) if path.is_file() else {}


def _find(recipe: str, beside: Path, command: str) -> Path:
    shipped = {path.stem: path for path in sorted((SHIPPED / command).glob("*.toml"))}
    if os.path.isfile(beside / recipe):  # pathlib raises for a name that is too long.
        return beside / recipe
    if recipe.casefold() not in shipped:
        raise OneiroError(
            f"There is no recipe '{recipe}'. Give a TOML file, or one of: {', '.join(shipped)}."
        )
    return shipped[recipe.casefold()]


def _tidied(table: dict[str, Any]) -> dict[str, Any]:
    """Keys may be spelled as their flags are, and in any letter case."""
    tidy = {}
    for key, value in table.items():
        name = key.casefold().replace("-", "_")
        if name in tidy:
            raise ValueError(f"'{key}' is given twice")
        tidy[name] = _tidied(value) if isinstance(value, dict) else value
    return tidy


def anchored(table: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A relative path counts from the file that gives it."""

    def located(name: Any, may_be_an_id: bool) -> Any:
        if isinstance(name, str) and "://" in name:
            require_named(name, "contact", "--policy")
            return name
        if not isinstance(name, str) or (may_be_an_id and is_hub_id(Path(name), folder)):
            return name
        return str(folder / os.path.expanduser(name))

    table = dict(table)
    if isinstance(table.get("datasets"), list):
        table["datasets"] = [located(name, True) for name in table["datasets"]]
    if isinstance(bundle := table.get("bundle"), dict):
        table["bundle"] = {key: located(bundle[key], key == "vae") for key in bundle}
    if isinstance(simulator := table.get("simulator"), dict) and "python" in simulator:
        table["simulator"] = simulator | {"python": located(simulator["python"], False)}
    if isinstance(vla := table.get("vla"), dict):
        # These may also be an id or a key, and such a key often names its dataset's folder too.
        for key, is_there in (("tokenizer", os.path.exists), ("statistics", os.path.isfile)):
            if vla.get(key) and is_there(path := folder / str(vla[key])):
                table["vla"] = table["vla"] | {key: str(path)}
    return table | {key: located(table[key], key in HUB_KEYS) for key in PATH_KEYS if key in table}


def merged(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    nested = [k for k in over if isinstance(over[k], dict) and isinstance(under.get(k), dict)]
    return under | over | {key: merged(under[key], over[key]) for key in nested}
