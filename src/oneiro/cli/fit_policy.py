"""`oneiro fit policy`"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro
from tyro.conf import Positional

from oneiro.api.options import (
    OnDevice,
    Parallel,
    Resumable,
    architecture_at,
    early_flags,
    settings_in,
)
from oneiro.api.terminal import Terminal
from oneiro.config.recipes import architecture_defaults
from oneiro.core.records import from_plain
from oneiro.fitting.settings import CloneSettings
from oneiro.policies.registry import BUILT_IN


@dataclass(frozen=True, kw_only=True)
class Args(Resumable, OnDevice, Parallel, CloneSettings):
    datasets: Positional[tuple[Path, ...]]
    """LeRobot datasets of one robot."""
    out: Path
    """The policy's folder."""


def defaults(flags: list[str]) -> Args:
    known = early_flags(flags)
    architecture = (
        architecture_at(known.init) if known.init and not known.help else known.architecture
    )
    table = architecture_defaults(architecture or BUILT_IN, "tune" if known.init else "clone")
    settings = from_plain(CloneSettings, table, "the defaults")
    return Args(**vars(settings), datasets=tyro.MISSING, out=tyro.MISSING)


def run(args: Args) -> dict[str, Any]:
    from oneiro.backend.device import pick_device
    from oneiro.fitting.cloning import clone_policy

    return clone_policy(
        args.datasets,
        settings_in(args, CloneSettings),
        args.out,
        pick_device(args.device),
        workers=args.worker_count,
        monitor=Terminal(),
        **args.on_existing,
    )


def summarise(result: dict[str, Any]) -> str:
    return "Cloned {episodes} episodes into {policy}. `oneiro eval` measures it.".format(**result)
