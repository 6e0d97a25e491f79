"""`oneiro fit world`"""

from __future__ import annotations

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro
from tyro.conf import Positional

from oneiro.cli.options import OnDevice, Parallel, Resumable, settings_in
from oneiro.cli.terminal import Terminal
from oneiro.core.recipes import read_recipe
from oneiro.core.records import from_plain
from oneiro.fitting.settings import WorldFitSettings


@dataclass(frozen=True, kw_only=True)
class Args(Resumable, OnDevice, Parallel, WorldFitSettings):
    datasets: Positional[tuple[Path, ...]]
    """LeRobot datasets of one robot, with successes and failures."""
    out: Path
    """The world's folder."""
    recipe: str | None = None
    """A TOML file of settings, or the name of a shipped one. Flags win over it."""


def defaults(flags: list[str]) -> Args:
    early = argparse.ArgumentParser("oneiro fit world", add_help=False, allow_abbrev=False)
    early.add_argument("--recipe")
    recipe = early.parse_known_args(flags)[0].recipe
    source, table = read_recipe(recipe, "world") if recipe else ("the defaults", {})
    settings = from_plain(WorldFitSettings, table, source)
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
