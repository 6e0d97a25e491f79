"""Settings from a TOML recipe."""

from __future__ import annotations

import tomllib
from pathlib import Path
from typing import Any

from oneiro.core.errors import OneiroError
from oneiro.core.files import read_text
from oneiro.core.hub import is_hub_id

SHIPPED = Path(__file__).parents[1] / "recipes"
# The settings that hold paths, and those of them that may be a Hugging Face id instead.
PATH_KEYS, HUB_KEYS = ("policy", "world", "starts", "init"), ("world",)


def read_recipe(recipe: str, command: str) -> tuple[Path, dict[str, Any]]:
    """The file and its settings. `recipe` is a path, or the name of one shipped for `command`."""
    path = _find(recipe, SHIPPED / command)
    try:
        return path, anchored(_tidied(tomllib.loads(read_text(path))), path.parent)
    except tomllib.TOMLDecodeError as error:
        raise OneiroError(f"{path} is not valid TOML: {error}. Correct that line.") from None


def _find(recipe: str, folder: Path) -> Path:
    shipped = {path.stem: path for path in folder.glob("*.toml")}
    if Path(recipe).is_file():
        return Path(recipe)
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
            raise tomllib.TOMLDecodeError(f"'{key}' is given twice")
        tidy[name] = _tidied(value) if isinstance(value, dict) else value
    return tidy


def anchored(table: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A relative path counts from the file that gives it."""
    given = [key for key in PATH_KEYS if isinstance(table.get(key), str)]
    given = [key for key in given if key not in HUB_KEYS or not is_hub_id(Path(table[key]), folder)]
    return table | {key: str(folder / Path(table[key]).expanduser()) for key in given}


def merged(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    nested = [k for k in over if isinstance(over[k], dict) and isinstance(under.get(k), dict)]
    return under | over | {key: merged(under[key], over[key]) for key in nested}
