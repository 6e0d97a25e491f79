"""`oneiro.train`"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tyro.conf import FlagCreatePairsOff

from oneiro.algorithms.grpo.settings import TrainSettings
from oneiro.algorithms.residual.settings import ResidualTrainSettings
from oneiro.api.arguments import PathLike
from oneiro.api.calls import command, on_every_rank, require_flags_of, stated
from oneiro.api.fit_policy import architecture_at
from oneiro.api.options import FromRecipe, OnDevice, Parallel, Resumable, Tracked
from oneiro.api.results import TrainResult
from oneiro.api.terminal import Terminal
from oneiro.config.recipes import anchored, architecture_defaults, read_recipe
from oneiro.config.resolve import Table, resolve_settings
from oneiro.core.errors import OneiroError
from oneiro.core.hub import local_folder
from oneiro.core.migrations import retuned_settings
from oneiro.core.records import to_plain
from oneiro.core.residual import is_latent_world
from oneiro.core.spec import WORLD_FILE
from oneiro.runs.folder import RunFolder, RunRecord
from oneiro.runs.resume import without
from oneiro.training.tracking import tracking
from oneiro.wire.urls import is_url


@dataclass(frozen=True, kw_only=True)
class TrainOptions(FromRecipe, Resumable, OnDevice, Parallel, Tracked):
    out: Path
    """The run's folder. The result is RUN/policy."""
    dry_run: FlagCreatePairsOff[bool] = False
    """Check the inputs and print the settings, without loading weights or writing a run. Inputs on
    Hugging Face are downloaded."""


def train(
    *, out: PathLike, world: PathLike | None = None, policy: PathLike | None = None, **options: Any
) -> TrainResult:
    """Improve `policy` in `world`, and leave the result in `out`/policy.

    A latent world model trains a residual, and a video one the policy's own weights with GRPO.
    `options` are the flags of `oneiro train`, such as `recipe`, `iterations` and `resume`.
    """
    given = options | stated(world=world, policy=policy) | {"out": out}
    with command(TrainOptions, given, ResidualTrainSettings, TrainSettings) as (args, overrides):
        algorithm = _train_residual if _is_latent(args, overrides) else _train_weights
        return TrainResult(algorithm(args, overrides))


def _resumed(args: TrainOptions) -> RunRecord | None:
    run = RunFolder(args.out)
    return run.read() if args.resume and run.exists() else None


def _is_latent(args: TrainOptions, overrides: Table) -> bool:
    """Whether the world model is, whichever way it is named."""
    world = overrides.get("world")
    if not world and args.recipe:
        world = read_recipe(args.recipe, "train")[1].get("world")
    if isinstance(world, str):
        try:
            return is_latent_world(local_folder(Path(world), only=(WORLD_FILE,)))
        except OneiroError:  # The plan names one that cannot be fetched.
            return False
    record = _resumed(args)
    return bool(record and record.is_residual)


def _train_residual(args: TrainOptions, overrides: Table) -> Table:
    from oneiro.algorithms.residual.train import plan_residual, train_residual
    from oneiro.backend.device import pick_device

    require_flags_of(ResidualTrainSettings, overrides, "`train` in a latent world model")
    stored = {}
    if (resumed := _resumed(args)) and resumed.is_residual:
        stored = without(resumed.settings, ["method"])
        if is_url(stored["policy"]):  # Only the caller can name a server.
            del stored["policy"]
    settings = resolve_settings(
        ResidualTrainSettings, "train", recipe=args.recipe, overrides=overrides,
        stored=anchored(stored, args.out),
    )  # fmt: skip
    device, folder, monitor = pick_device(args.device), RunFolder(args.out), Terminal()
    plan = plan_residual(settings)
    monitor.warn_each(plan.base.warnings)
    if args.dry_run:
        record = plan.record(folder, device)
        plan.check(folder, record, **args.on_existing)
        return {"dry_run": True, "device": str(device), "settings": record.settings}
    with tracking(args.wandb, args.out, to_plain(settings), monitor):
        rows = train_residual(plan, folder, device, monitor=monitor, **args.on_existing)
    return _summary(folder, rows)


def grpo_settings(args: TrainOptions, overrides: Table) -> TrainSettings:
    resumed = _resumed(args)
    stored = anchored(resumed.settings, args.out) if resumed else {}
    return resolve_settings(
        TrainSettings,
        "train",
        recipe=args.recipe,
        overrides=overrides,
        stored=stored,
        pinned=retuned_settings(stored) | stated(safety_budget=stored.get("safety_budget")),
        defaults=lambda table: architecture_defaults(architecture_at(table.get("policy")), "train"),
    )


def _train_weights(args: TrainOptions, overrides: Table) -> Table:
    from oneiro.algorithms.grpo.plan import make_plan
    from oneiro.algorithms.grpo.trainer import train as train_grpo

    require_flags_of(TrainSettings, overrides, "`train` without a latent world model")
    settings, folder = grpo_settings(args, overrides), RunFolder(args.out)
    with on_every_rank(args.device) as (ranks, monitor):
        plan = make_plan(settings, ranks)
        monitor.warn_each(plan.warnings)
        if args.dry_run:
            plan.check(folder, plan.record(folder, ranks.device), **args.on_existing)
            return {"dry_run": True, "device": str(ranks.device)} | plan.forecast(ranks)
        project, workers = args.wandb if ranks.leads else None, args.worker_count
        with tracking(project, args.out, to_plain(plan.settings), monitor):
            rows = train_grpo(
                plan, folder, ranks, workers=workers, monitor=monitor, **args.on_existing
            )
    frames = sum(row.get("imagined/frames", 0) for row in rows)
    seconds = sum(row.get("time/rollout", 0) for row in rows)
    return _summary(folder, rows) | {"imagined_frames_per_second": frames / seconds}


def _summary(folder: RunFolder, rows: list[Table]) -> Table:
    summary = {
        "run": str(folder.path),
        "policy": str(folder.policy),
        "iterations": rows[-1]["iteration"],
        "seconds": rows[-1]["time/total"],
    }
    for source in ("imagined", "measured"):
        if evaluations := [row for row in rows if f"{source}/success" in row]:
            summary[source] = {
                "episodes": evaluations[-1][f"{source}/episodes"],
                "success_before": evaluations[0][f"{source}/success"],
                "success": evaluations[-1][f"{source}/success"],
            }
    return summary
