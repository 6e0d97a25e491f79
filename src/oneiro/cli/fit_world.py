"""`oneiro fit world`"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import tyro
from tyro.conf import Positional

from oneiro.api.options import (
    FromRecipe,
    OnDevice,
    Parallel,
    Resumable,
    early_flags,
    recipe_table,
    settings_in,
    world_defaults,
)
from oneiro.api.terminal import monitor_for
from oneiro.cli import fit_latent_world
from oneiro.config.recipes import merged
from oneiro.core.records import from_plain, to_plain
from oneiro.fitting.settings import WorldFitSettings


@dataclass(frozen=True, kw_only=True)
class Args(FromRecipe, Resumable, OnDevice, Parallel, WorldFitSettings):
    datasets: Positional[tuple[Path, ...]]
    """LeRobot datasets of one robot, with successes and failures."""
    out: Path
    """The world's folder."""
    kind: Literal["video", "latent"] = "video"
    """`latent` is for the residual method, and has other flags: see `--kind latent --help`."""


def variant(flags: list[str]) -> ModuleType | None:
    return fit_latent_world if early_flags(flags).kind == "latent" else None


def defaults(flags: list[str]) -> Args:
    known, (source, table) = early_flags(flags), recipe_table(flags, "world")
    if not known.help:
        init = known.init or table.get("init")
        own = world_defaults(
            None if str(init) == "None" else init, known.adapter_rank or table.get("adapter_rank")
        )
        table = merged(own, table)
    settings = from_plain(WorldFitSettings, merged(to_plain(WorldFitSettings()), table), source)
    return Args(**vars(settings), datasets=tyro.MISSING, out=tyro.MISSING)


def run(args: Args) -> dict[str, Any]:
    from oneiro.fitting.world import fit_world
    from oneiro.training.ranks import joined_ranks

    with joined_ranks(args.device) as ranks:
        config = fit_world(
            args.datasets,
            settings_in(args, WorldFitSettings),
            args.out,
            ranks,
            workers=args.worker_count,
            monitor=monitor_for(ranks.leads),
            **args.on_existing,
        )
    if not ranks.leads:
        raise SystemExit(0)
    return {"world": str(args.out), "violations": to_plain(config.costs)["errors"]} | config.fit


def summarise(result: dict[str, Any]) -> str:
    lines = ["Fitted {world} to {episodes} episodes.".format(**result)]
    if "kept_step" in (dynamics := result["dynamics"]):
        outlook = (
            "It was still falling, so a longer fit should help."
            if dynamics["still_improving"]
            else "It had stopped falling, so more episodes should help more than more steps."
        )
        lines.append(
            "Its dynamics are those of step {kept_step} of {steps}, where the held-out loss was "
            "lowest. ".format(**dynamics)
            + outlook
        )
    if "held_out" in result:
        lines.append(
            "Replaying held-out actions, it imagined success in {false_successes} of {failures} "
            "real failures and missed {missed_successes} of {successes} real successes. "
            "Its codec reaches {codec_psnr:.1f} dB.".format(**result["held_out"])
        )
    lines += [
        "Violations of {channel}: it imagined one in {false} of {clean} clean episodes, and missed "
        "{missed} of {unsafe} unsafe ones.".format(**errors).replace("of any:", "of any channel:")
        for errors in result["violations"]
    ]
    return "\n".join(lines)
