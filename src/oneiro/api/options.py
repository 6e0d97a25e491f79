"""Options that several commands share. Each field is a flag, and a keyword argument."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any, TypeVar

from tyro.conf import FlagCreatePairsOff

from oneiro.core.errors import OneiroError
from oneiro.core.processes import MAX_WORKERS, usable_cores

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Writing:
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
class Tracked:
    wandb: str | None = None
    """Also send the settings and metrics to this PROJECT or ENTITY/PROJECT of Weights & Biases. It
    needs the extra `wandb`."""


@dataclass(frozen=True, kw_only=True)
class FromRecipe:
    recipe: str | None = None
    """A TOML file of settings, or the name of a shipped one. Flags override it."""


def settings_in(args: object, kind: type[T]) -> T:
    """The part of a command's arguments that it inherited from `kind`."""
    return kind(**{field.name: getattr(args, field.name) for field in fields(kind)})  # type: ignore[arg-type]
