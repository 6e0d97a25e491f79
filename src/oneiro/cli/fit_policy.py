"""`oneiro fit policy`"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tyro.conf import Positional

from oneiro.cli.options import OnDevice, Parallel, Writing, settings_in
from oneiro.cli.terminal import Terminal
from oneiro.fitting.settings import CloneSettings


@dataclass(frozen=True, kw_only=True)
class Args(Writing, OnDevice, Parallel, CloneSettings):
    datasets: Positional[tuple[Path, ...]]
    """LeRobot datasets of one robot."""
    out: Path
    """The policy's folder."""


def run(args: Args) -> dict[str, Any]:
    from oneiro.backend.device import pick_device
    from oneiro.fitting.cloning import clone_policy

    return clone_policy(
        args.datasets,
        settings_in(args, CloneSettings),
        args.out,
        pick_device(args.device),
        workers=args.worker_count,
        overwrite=args.overwrite,
        monitor=Terminal(),
    )


def summarise(result: dict[str, Any]) -> str:
    return "Cloned {episodes} episodes into {policy}. `oneiro eval` measures it.".format(**result)
