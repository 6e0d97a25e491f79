"""`oneiro train`"""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import tyro
from tyro.conf import FlagCreatePairsOff

from oneiro.api.options import (
    FromRecipe,
    OnDevice,
    Parallel,
    Resumable,
    architecture_at,
    early_flags,
    recipe_table,
    settings_in,
)
from oneiro.api.terminal import monitor_for
from oneiro.cli import train_residual
from oneiro.config.recipes import anchored, architecture_defaults, merged, read_recipe
from oneiro.core.errors import OneiroError
from oneiro.core.hub import local_folder
from oneiro.core.migrations import require_resumable, retuned_settings
from oneiro.core.records import from_plain
from oneiro.core.residual import is_latent_world
from oneiro.core.spec import WORLD_FILE
from oneiro.rl.settings import TrainSettings
from oneiro.runs.folder import RunFolder


@dataclass(frozen=True, kw_only=True)
class Args(FromRecipe, Resumable, OnDevice, Parallel, TrainSettings):
    out: Path
    """The run's folder. The result is RUN/policy. These flags are GRPO's, for a video world model.
    With a latent one as --world, --help lists those of the residual method."""
    dry_run: FlagCreatePairsOff[bool] = False
    """Check the inputs and print the settings, without loading weights or writing anything."""


def variant(flags: list[str]) -> ModuleType | None:
    """The algorithm follows the kind of world model, whichever way that is named."""
    known = early_flags(flags)
    world = known.world or recipe_table(flags, "train")[1].get("world")
    if isinstance(world, (str, Path)):
        with suppress(OneiroError):  # One that cannot be fetched is named once the flags are read.
            described = local_folder(Path(world), only=(WORLD_FILE,))
            return train_residual if is_latent_world(described) else None
        return None
    resumed = known.resume and known.out and RunFolder(known.out)
    is_residual = resumed and resumed.exists() and resumed.read().is_residual
    return train_residual if is_residual else None


def defaults(flags: list[str]) -> Args:
    """What flags then change: the policy's defaults, under a resumed run's, under the recipe."""
    known = early_flags(flags)
    table: dict[str, Any] = {}
    source: object = "the defaults"
    if known.resume and known.out and (resumed := RunFolder(known.out)).exists():
        source, table = resumed.path, anchored(resumed.read().settings, resumed.path)
        require_resumable(table, resumed.path)
    if known.recipe:
        kept = retuned_settings(table)
        if table.get("safety_budget") is not None:
            kept["safety_budget"] = table["safety_budget"]
        source, recipe = read_recipe(known.recipe, "train", kept)
        table = merged(table, recipe)
    if not known.help:
        policy = known.policy or table.get("policy")
        own = architecture_defaults(
            architecture_at(policy if isinstance(policy, (str, Path)) else None), "train"
        )
        table = merged(own, table)
    return Args(**vars(from_plain(TrainSettings, table, source)), out=tyro.MISSING)


def run(args: Args) -> dict[str, Any]:
    from oneiro.rl.plan import make_plan
    from oneiro.rl.trainer import train
    from oneiro.training.ranks import joined_ranks

    with joined_ranks(args.device) as ranks:
        plan = make_plan(settings_in(args, TrainSettings), ranks)
        folder, monitor = RunFolder(args.out), monitor_for(ranks.leads)
        for warning in plan.warnings:
            monitor.warn(warning)
        if args.dry_run:
            plan.check(folder, plan.record(folder, ranks.device), **args.on_existing)
            result = {"dry_run": True, "device": str(ranks.device)} | plan.forecast(ranks)
        else:
            rows = train(
                plan, folder, ranks, workers=args.worker_count, monitor=monitor, **args.on_existing
            )
    if not ranks.leads:
        raise SystemExit(0)
    return result if args.dry_run else _result(args, folder, rows)


def _result(args: Args, folder: RunFolder, rows: list[dict[str, Any]]) -> dict[str, Any]:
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
        opening = f"The inputs fit together. Training on {result['device']} would use:"
        return "\n".join([opening, settings, *_forecast(result)])
    lines = [
        "Trained {policy} for {iterations} iterations in {seconds:.0f} s, imagining "
        "{imagined_frames_per_second:,.0f} frames/s.".format(**result)
    ]
    for source in ("imagined", "measured"):
        if source in result:
            change = "from {success_before:.0%} to {success:.0%} over {episodes} episodes"
            lines.append(f"{source.capitalize()} success went {change.format(**result[source])}.")
    return "\n".join([*lines, "Only `oneiro eval --baseline` can say whether it is better."])


def _forecast(result: dict[str, Any]) -> list[str]:
    memory = result["memory"]
    lines = [
        f"By calculation it needs {memory['peak_bytes'] / 2**30:.1f} GiB on each device, "
        f"with offload {memory['offload']} and micro-batch {memory['micro_batch'] or 'any'}."
    ]
    if hours := result["h100_hours"]:
        lines.append(
            f"By calculation it takes up to {hours:,.1f} hours on {result['ranks']} x H100. "
            "Episodes that succeed early, and groups with nothing to teach, make it shorter."
        )
    return lines
