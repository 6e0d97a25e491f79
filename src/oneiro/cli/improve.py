"""`oneiro improve`"""

from __future__ import annotations

import json
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import tyro
from tyro.conf import FlagCreatePairsOff, Positional

from oneiro.api.options import OnDevice, Parallel, Resumable, settings_in
from oneiro.api.terminal import Terminal
from oneiro.cli.rounds import describe_plan, describe_rounds
from oneiro.config.recipes import merged, read_recipe
from oneiro.core.errors import OneiroError
from oneiro.core.migrations import require_resumable, retuned_settings
from oneiro.core.records import from_plain
from oneiro.evaluation.rounds import ImproveFolder
from oneiro.pipeline.method import method_of, refuse_finetuning_keys
from oneiro.pipeline.settings import Method, ResidualFlags, ResidualRecipe
from oneiro.wire.urls import is_url
from oneiro.workflows.improve.settings import ROBOT_BUDGET, FinetuningFlags, Loop, Recipe


@dataclass(frozen=True, kw_only=True)
class Args(Resumable, OnDevice, Parallel, FinetuningFlags, ResidualFlags):
    recipe: Positional[str | None] = None
    """A TOML file of settings, or the name of a shipped one, such as tabletop. Flags win. None is
    needed with --env and --policy."""
    out: Path
    """The run's folder. A policy that was shown to be better is left in RUN/policy."""
    method: Method | None = None  # type: ignore[assignment]
    """`residual` learns a bounded correction to a frozen policy, in a latent world model.
    `finetune` trains the policy's own weights in a video world model. The default is `residual`,
    unless the recipe has [fit], [keyframes], [distill] or [train]."""
    dry_run: FlagCreatePairsOff[bool] = False
    """Check the inputs and print the plan, without spending an episode or writing anything."""


def defaults_under(args: Args) -> Args:
    """The recipe's settings, for the flags to be read over again."""
    recipe = _read(args)[1]
    flags = vars(settings_in(recipe, Loop if isinstance(recipe, Recipe) else ResidualFlags))
    flags["policy"] = recipe.policy and str(recipe.policy)
    return Args(**flags, out=tyro.MISSING)


def _read(args: Args) -> tuple[object, Recipe | ResidualRecipe]:
    run = ImproveFolder(args.out)
    stored = run.read().settings if args.resume and run.exists() else {}
    require_resumable(stored, run.path)
    source, table = read_recipe(args.recipe, "improve") if args.recipe else ("the flags", {})
    method = method_of(table if args.recipe else stored, args.method)
    if stored and method_of(stored) != method:
        raise OneiroError(
            f"{run.path} began with the method {method_of(stored)}. Keep to that, or start a new "
            "run with another --out."
        )
    if method == "residual":
        refuse_finetuning_keys(table, source)
        # A stored file may name no code and no server, so those are given again.
        kept = {key: stored[key] for key in stored if key not in ("policy", "env", "simulator")}
        return source, from_plain(ResidualRecipe, merged(kept, table) | {"method": method}, source)
    if stored and args.recipe:
        # A shipped policy moves with the installation.
        begun_with = {key: value for key, value in stored.items() if key != "policy"}
        source, table = read_recipe(args.recipe, "improve", begun_with)
    if isinstance(stored.get("train"), dict):
        table = merged({"train": retuned_settings(stored["train"])}, table)
    if not (args.env or table.get("env")):
        table = {"budget": ROBOT_BUDGET} | table
    return source, from_plain(Recipe, table | {"method": method}, source)


def run(args: Args) -> dict[str, Any]:
    from oneiro.training.ranks import rank_count

    if rank_count() > 1:
        raise OneiroError("`improve` runs on one device. Start it without torchrun.")
    source, recipe = _read(args)
    if isinstance(recipe, Recipe):
        return _finetune(args, recipe, source)
    return _learn_residual(args, recipe, source)


def _learn_residual(args: Args, recipe: ResidualRecipe, source: object) -> dict[str, Any]:
    from oneiro.backend.device import pick_device
    from oneiro.pipeline.forecast import forecast
    from oneiro.pipeline.residual_plan import plan_residual_run
    from oneiro.pipeline.residual_round import play_residual_round
    from oneiro.policies.residual.naming import naming_base

    _refuse_flags(args, FinetuningFlags(), [field.name for field in fields(FinetuningFlags)])
    recipe = replace(recipe, **vars(settings_in(args, ResidualFlags)))
    device = pick_device(args.device)
    # The residuals of this run have the served policy as their base, and it has been named.
    with naming_base(args.policy if is_url(args.policy) else args.base):
        plan = plan_residual_run(recipe, source, ImproveFolder(args.out))
        result = _carry_out(args, plan, play_residual_round, device)
    return result | forecast(plan, device) if args.dry_run else result


def _finetune(args: Args, recipe: Recipe, source: object) -> dict[str, Any]:
    from oneiro.backend.device import pick_device
    from oneiro.workflows.improve.finetuning import play_finetuning_round
    from oneiro.workflows.improve.plan import plan_rounds

    _refuse_flags(args, ResidualFlags(), ["encoder", "cameras"])
    if is_url(args.policy):
        raise OneiroError("A served policy cannot be fine-tuned. Pass --method residual.")
    flags = vars(settings_in(args, Loop))
    flags["policy"] = args.policy and Path(args.policy)
    device = pick_device(args.device)
    plan = plan_rounds(replace(recipe, **flags), source, ImproveFolder(args.out))
    return _carry_out(args, plan, play_finetuning_round, device)


def _carry_out(args: Args, plan: Any, play_round: Any, device: Any) -> dict[str, Any]:
    from oneiro.evaluation.comparison.promotion import promotion_level
    from oneiro.pipeline.loop import check_improve_folder, play_rounds

    folder, monitor = ImproveFolder(args.out), Terminal()
    if not args.dry_run:
        return play_rounds(
            plan, play_round, folder, device, workers=args.worker_count, monitor=monitor,
            **args.on_existing,
        )  # fmt: skip
    check_improve_folder(plan, folder, device, **args.on_existing)
    for note in plan.notes():
        monitor.info(note)
    for warning in plan.warnings:
        monitor.warn(warning)
    record = plan.record(device)
    return {
        "dry_run": True,
        "device": record.device,
        "settings": record.settings,
        "recorded_episodes": list(plan.recorded),
        "promotion_level": promotion_level(plan.loop.verdicts, bool(plan.budgets)),
    }


def _refuse_flags(args: Args, defaults: object, names: list[str]) -> None:
    for name in names:
        if getattr(args, name) != getattr(defaults, name):
            raise OneiroError(
                f"--{name.replace('_', '-')} is not a flag of the method {args.method}. Leave it "
                "out, or pass another --method."
            )


def summarise(result: dict[str, Any]) -> str:
    if "dry_run" not in result:
        return describe_rounds(result)
    if result["settings"]["method"] == "residual":
        return describe_plan(result)
    return json.dumps(result["settings"], indent=2, ensure_ascii=False) + (
        "\nThe inputs fit together. The rounds would record {recorded_episodes} episodes, and "
        "promote at p < {promotion_level:.2g}.".format(**result)
    )
