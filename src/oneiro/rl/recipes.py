"""Training settings from a TOML recipe, or from the run that is being resumed."""

from __future__ import annotations

import tomllib
from pathlib import Path
from typing import Any

from oneiro.core.errors import OneiroError
from oneiro.core.files import read_text
from oneiro.core.records import from_plain
from oneiro.rl.settings import PATH_SETTINGS, TrainSettings
from oneiro.training.run_folder import RunFolder

SHIPPED = Path(__file__).parents[1] / "recipes"


def base_settings(recipe: str | None, resumed: RunFolder | None) -> TrainSettings:
    """What flags then change: the defaults, under a resumed run's settings, under the recipe."""
    table: dict[str, Any] = {}
    source: object = "the defaults"
    if resumed and resumed.exists():
        table, source = _anchored(resumed.read().settings, resumed.path), resumed.path
    if recipe:
        source = path = _find(recipe)
        try:
            table = _merged(table, _anchored(_tidied(tomllib.loads(read_text(path))), path.parent))
        except tomllib.TOMLDecodeError as error:
            raise OneiroError(f"{path} is not valid TOML: {error}. Correct that line.") from None
    return from_plain(TrainSettings, table, source)


def _find(recipe: str) -> Path:
    shipped = {path.stem: path for path in SHIPPED.glob("*.toml")}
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


def _anchored(table: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A relative path counts from the file that gives it."""
    given = [key for key in PATH_SETTINGS if isinstance(table.get(key), str)]
    return table | {key: str(folder / Path(table[key]).expanduser()) for key in given}


def _merged(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    nested = [k for k in over if isinstance(over[k], dict) and isinstance(under.get(k), dict)]
    return under | over | {key: _merged(under[key], over[key]) for key in nested}
