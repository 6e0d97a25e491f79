"""`oneiro fit world`"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tyro.conf import Positional

from oneiro.cli.options import OnDevice, Parallel, Resumable, settings_in
from oneiro.cli.terminal import Terminal
from oneiro.fitting.settings import WorldFitSettings


@dataclass(frozen=True, kw_only=True)
class Args(Resumable, OnDevice, Parallel, WorldFitSettings):
    datasets: Positional[tuple[Path, ...]]
    """LeRobot datasets of one robot, with successes and failures."""
    out: Path
    """The world's folder."""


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
