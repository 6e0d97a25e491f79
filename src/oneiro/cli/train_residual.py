"""`oneiro train`, in a latent world model"""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro
from tyro.conf import FlagCreatePairsOff

from oneiro.algorithms.settings import ResidualTrainSettings
from oneiro.api.options import (
    FromRecipe,
    OnDevice,
    Parallel,
    Resumable,
    early_flags,
    recipe_table,
    settings_in,
)
from oneiro.api.terminal import Terminal
from oneiro.config.recipes import anchored, merged
from oneiro.core.records import from_plain
from oneiro.runs.folder import RunFolder
from oneiro.wire.urls import is_url


@dataclass(frozen=True, kw_only=True)
class Args(FromRecipe, Resumable, OnDevice, Parallel, ResidualTrainSettings):
    out: Path
    """The run's folder. The result is RUN/policy."""
    dry_run: FlagCreatePairsOff[bool] = False
    """Check the inputs and print the settings, without loading weights or writing anything."""


def defaults(flags: list[str]) -> Args:
    """What flags then change: a resumed run's settings, under the recipe."""
    known, (source, table) = early_flags(flags), recipe_table(flags, "train")
    run = RunFolder(known.out) if known.resume and known.out else None
    if run and run.exists() and (record := run.read()).is_residual:
        stored = {key: value for key, value in record.settings.items() if key != "method"}
        if is_url(stored["policy"]):  # Only the command line can name a server.
            del stored["policy"]
        table = merged(anchored(stored, run.path), table)
    return Args(**vars(from_plain(ResidualTrainSettings, table, source)), out=tyro.MISSING)


def run(args: Args) -> dict[str, Any]:
    from oneiro.algorithms.residual import plan_residual, train_residual
    from oneiro.backend.device import pick_device

    device, folder, monitor = pick_device(args.device), RunFolder(args.out), Terminal()
    plan = plan_residual(settings_in(args, ResidualTrainSettings))
    for warning in plan.base.warnings:
        monitor.warn(warning)
    if args.dry_run:
        record = plan.record(folder, device)
        plan.check(folder, record, **args.on_existing)
        return {"dry_run": True, "device": str(device), "settings": record.settings}
    first, *_, last = train_residual(plan, folder, device, monitor=monitor, **args.on_existing)
    return {
        "run": str(args.out),
        "policy": str(folder.policy),
        "iterations": last["iteration"],
        "seconds": last["time/total"],
        "imagined": {
            "episodes": last["imagined/episodes"],
            "success_before": first["imagined/success"],
            "success": last["imagined/success"],
        },
    }


def summarise(result: dict[str, Any]) -> str:
    if "dry_run" in result:
        settings = json.dumps(result["settings"], indent=2, ensure_ascii=False)
        return f"The inputs fit together. Training on {result['device']} would use:\n{settings}"
    return "\n".join(
        [
            "Trained the residual {policy} for {iterations} iterations in {seconds:.0f} s.".format(
                **result
            ),
            "Imagined success went from {success_before:.0%} to {success:.0%}, estimated from "
            "{episodes} recorded episodes.".format(**result["imagined"]),
            "Only `oneiro eval --baseline` can say whether it is better.",
        ]
    )
