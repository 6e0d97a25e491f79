"""Options that several commands share."""

from __future__ import annotations

import argparse
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

from tyro.conf import FlagCreatePairsOff

from oneiro.config.recipes import read_recipe
from oneiro.core.errors import OneiroError
from oneiro.core.hub import local_folder
from oneiro.core.processes import MAX_WORKERS, usable_cores
from oneiro.core.records import from_plain
from oneiro.policies.registry import BUILT_IN

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Printing:
    json: FlagCreatePairsOff[bool] = False
    """Print the result as one JSON object. Progress goes to stderr."""


@dataclass(frozen=True, kw_only=True)
class Writing(Printing):
    overwrite: FlagCreatePairsOff[bool] = False
    """Replace this command's earlier output."""


@dataclass(frozen=True, kw_only=True)
class Plugging:
    plugin: str | None = None
    """The module:factory that opens a plug-in policy's folder. Only a plug-in that the command
    line names is ever imported."""
    base: str | None = None
    """The base of a residual policy, where that has moved or is behind a server's URL."""


@dataclass(frozen=True, kw_only=True)
class OnDevice(Plugging):
    device: str = "auto"
    """auto, cpu, cuda or cuda:N. `auto` is CUDA when there is one."""


@dataclass(frozen=True, kw_only=True)
class Parallel:
    workers: int | None = None
    """Processes for simulating and decoding; by default one a core. No result depends on it."""

    @property
    def worker_count(self) -> int:
        if self.workers is None:
            return min(usable_cores(), 32)
        if not 1 <= self.workers <= MAX_WORKERS:
            raise OneiroError(f"--workers is {self.workers}, but must be from 1 to {MAX_WORKERS}.")
        return self.workers


@dataclass(frozen=True, kw_only=True)
class Resumable(Writing):
    resume: FlagCreatePairsOff[bool] = False
    """Continue where an earlier call stopped, or begin if there was none."""

    @property
    def on_existing(self) -> dict[str, Any]:
        if self.resume and self.overwrite:
            raise OneiroError("Pass --resume or --overwrite, not both.")
        return {"resume": self.resume, "overwrite": self.overwrite}


@dataclass(frozen=True, kw_only=True)
class FromRecipe:
    recipe: str | None = None
    """A TOML file of settings, or the name of a shipped one. Flags win over it."""


def early_flags(flags: list[str]) -> argparse.Namespace:
    """The flags that decide the defaults of the others."""
    early = argparse.ArgumentParser("oneiro", add_help=False, allow_abbrev=False)
    early.add_argument("--recipe")
    early.add_argument("--plugin")
    early.add_argument("--kind")
    early.add_argument("--architecture")
    early.add_argument("--adapter-rank")
    for name in ("--out", "--policy", "--init", "--world"):
        early.add_argument(name, type=Path)
    early.add_argument("-h", "--help", action="store_true")
    early.add_argument("--resume", action="store_true")
    return early.parse_known_args(flags)[0]


def architecture_at(policy: Path | str | None) -> str:
    """Anything that is no policy passes for the built-in one here, and is refused later."""
    from oneiro.policies.detection import find_architecture

    return (policy and find_architecture(local_folder(Path(policy)))) or BUILT_IN


def world_defaults(init: object, adapter_rank: object) -> dict[str, Any]:
    """Those of a fit that begins from `init`. Values of the wrong kind are refused later."""
    if not isinstance(init, (str, Path)):
        return {}
    from oneiro.fitting.pretrained import PretrainedInit

    rank = int(str(adapter_rank)) if str(adapter_rank).isdecimal() else None
    return PretrainedInit(Path(init)).defaults(rank)


def recipe_table(flags: list[str], command: str) -> tuple[object, dict[str, Any]]:
    """Where the settings come from, and those of the recipe that `flags` name."""
    recipe = early_flags(flags).recipe
    return read_recipe(recipe, command) if recipe else ("the defaults", {})


def recipe_settings(flags: list[str], command: str, kind: type[T]) -> T:
    """The defaults, under the recipe that `flags` name."""
    source, table = recipe_table(flags, command)
    return from_plain(kind, table, source)


def settings_in(args: object, kind: type[T]) -> T:
    """The part of a command's arguments that it inherited from `kind`."""
    return kind(**{field.name: getattr(args, field.name) for field in fields(kind)})  # type: ignore[arg-type]
