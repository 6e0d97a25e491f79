"""`oneiro fit world`"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro
from tyro.conf import Positional

from oneiro.cli.options import (
    FromRecipe,
    OnDevice,
    Parallel,
    Resumable,
    recipe_settings,
    settings_in,
)
from oneiro.cli.terminal import Terminal
from oneiro.fitting.settings import WorldFitSettings


@dataclass(frozen=True, kw_only=True)
class Args(FromRecipe, Resumable, OnDevice, Parallel, WorldFitSettings):
    datasets: Positional[tuple[Path, ...]]
    """LeRobot datasets of one robot, with successes and failures."""
    out: Path
    """The world's folder."""


def defaults(flags: list[str]) -> Args:
    settings = recipe_settings(flags, "world", WorldFitSettings)
    return Args(**vars(settings), datasets=tyro.MISSING, out=tyro.MISSING)


def run(args: Args) -> dict[str, Any]:
    from oneiro.backend.device import pick_device
    from oneiro.fitting.world import fit_world

    config = fit_world(
        args.datasets,
        settings_in(args, WorldFitSettings),
        args.out,
        pick_device(args.device),
        workers=args.worker_count,
        monitor=Terminal(),
        **args.on_existing,
    )
    return {"world": str(args.out)} | config.fit


def summarise(result: dict[str, Any]) -> str:
    text = "Fitted {world} to {episodes} episodes.".format(**result)
    if "held_out" in result:
        text += (
            " Replaying held-out actions, it imagined success in {false_successes} of {failures} "
            "real failures and missed {missed_successes} of {successes} real successes. "
            "Its codec reaches {codec_psnr:.1f} dB."
        ).format(**result["held_out"])
    return text
