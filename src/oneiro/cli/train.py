"""`oneiro train`"""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro
from tyro.conf import FlagCreatePairsOff

from oneiro.cli.options import FromRecipe, OnDevice, Parallel, Resumable, early_flags, settings_in
from oneiro.cli.terminal import Terminal
from oneiro.core.recipes import anchored, merged, read_recipe
from oneiro.core.records import from_plain, to_plain
from oneiro.rl.settings import TrainSettings
from oneiro.training.run_folder import RunFolder


@dataclass(frozen=True, kw_only=True)
class Args(FromRecipe, Resumable, OnDevice, Parallel, TrainSettings):
    out: Path
    """The run's folder. The result is RUN/policy."""
    dry_run: FlagCreatePairsOff[bool] = False
    """Check the inputs and print the settings, without loading weights or writing anything."""


def defaults(flags: list[str]) -> Args:
    """What flags then change: the defaults, under a resumed run's settings, under the recipe."""
    known = early_flags(flags)
    table: dict[str, Any] = {}
    source: object = "the defaults"
    if known.resume and known.out and (resumed := RunFolder(known.out)).exists():
        source, table = resumed.path, anchored(resumed.read().settings, resumed.path)
    if known.recipe:
        source, recipe = read_recipe(known.recipe, "train")
        table = merged(table, recipe)
    return Args(**vars(from_plain(TrainSettings, table, source)), out=tyro.MISSING)


def run(args: Args) -> dict[str, Any]:
    from oneiro.backend.device import pick_device
    from oneiro.rl.plan import check_run_folder, make_plan
    from oneiro.rl.trainer import train

    device = pick_device(args.device)
    plan = make_plan(settings_in(args, TrainSettings), device)
    folder, terminal = RunFolder(args.out), Terminal()
    for warning in plan.warnings:
        terminal.warn(warning)
    if args.dry_run:
        check_run_folder(folder, plan, plan.record(folder, device), **args.on_existing)
        return {"dry_run": True, "device": str(device), "settings": to_plain(plan.settings)}
    rows = train(
        plan, folder, device, workers=args.worker_count, monitor=terminal, **args.on_existing
    )
    frames = sum(row.get("imagined/frames", 0) for row in rows)
    result = {
        "run": str(args.out),
        "policy": str(folder.policy),
        "iterations": rows[-1]["iteration"],
        "seconds": rows[-1]["time/total"],
        "imagined_frames_per_second": frames / sum(row.get("time/rollout", 0) for row in rows),
    }
    for source in ("imagined", "measured"):
        if looks := [row for row in rows if f"{source}/success" in row]:
            result[source] = {
                "episodes": looks[-1][f"{source}/episodes"],
                "success_before": looks[0][f"{source}/success"],
                "success": looks[-1][f"{source}/success"],
            }
    return result


def summarise(result: dict[str, Any]) -> str:
    if "dry_run" in result:
        settings = json.dumps(result["settings"], indent=2, ensure_ascii=False)
        return f"The inputs fit together. Training on {result['device']} would use:\n{settings}"
    lines = [
        "Trained {policy} for {iterations} iterations in {seconds:.0f} s, imagining "
        "{imagined_frames_per_second:,.0f} frames/s.".format(**result)
    ]
    for source in ("imagined", "measured"):
        if source in result:
            change = "from {success_before:.0%} to {success:.0%} over {episodes} episodes"
            lines.append(f"{source.capitalize()} success went {change.format(**result[source])}.")
    return "\n".join([*lines, "Only `oneiro eval --baseline` can say whether it is better."])
