"""`oneiro improve`"""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import tyro
from tyro.conf import FlagCreatePairsOff, Positional

from oneiro.cli.options import OnDevice, Parallel, Resumable, settings_in
from oneiro.cli.scores import describe_scores
from oneiro.cli.terminal import Terminal
from oneiro.cli.waiting import describe_waiting
from oneiro.core.errors import OneiroError
from oneiro.core.recipes import read_recipe
from oneiro.core.records import from_plain
from oneiro.evaluation.results import BudgetCheck
from oneiro.evaluation.rounds import ImproveFolder
from oneiro.evaluation.safety import explain_budget, unmeasured_budget
from oneiro.workflows.improve.resuming import begun_with
from oneiro.workflows.improve.settings import ROBOT_BUDGET, Loop, Recipe


@dataclass(frozen=True, kw_only=True)
class Args(Resumable, OnDevice, Parallel, Loop):
    recipe: Positional[str]
    """A TOML file of settings, or the name of a shipped one, such as tabletop. Flags win."""
    out: Path
    """The run's folder. A policy that was shown to be better is left in RUN/policy."""
    dry_run: FlagCreatePairsOff[bool] = False
    """Check the inputs and print the settings, without spending an episode or writing anything."""


def defaults_under(args: Args) -> Args:
    """The recipe's settings, for the flags to be read over again."""
    loop = settings_in(_read(args)[1], Loop)
    return Args(**vars(loop), recipe=tyro.MISSING, out=tyro.MISSING)


def _read(args: Args) -> tuple[Path, Recipe]:
    run = ImproveFolder(args.out)
    earlier = begun_with(run) if args.resume and run.exists() else None
    source, table = read_recipe(args.recipe, "improve", earlier)
    if not (args.env or table.get("env")):
        table = {"budget": ROBOT_BUDGET} | table
    return source, from_plain(Recipe, table, source)


def run(args: Args) -> dict[str, Any]:
    from oneiro.backend.device import pick_device
    from oneiro.evaluation.promotion import promotion_level
    from oneiro.training.ranks import rank_count
    from oneiro.workflows.improve.loop import check_improve_folder, describe_power, improve
    from oneiro.workflows.improve.plan import plan_rounds

    if rank_count() > 1:
        raise OneiroError("`improve` runs on one device. Start it without torchrun.")
    source, recipe = _read(args)
    recipe = replace(recipe, **vars(settings_in(args, Loop)))
    folder = ImproveFolder(args.out)
    device, plan = pick_device(args.device), plan_rounds(recipe, source, folder)
    if not args.dry_run:
        return improve(
            plan, folder, device, workers=args.worker_count, monitor=Terminal(), **args.on_existing
        )
    check_improve_folder(plan, folder, device, **args.on_existing)
    if plan.robot:
        Terminal().info(describe_power(plan))
    for warning in plan.warnings:
        Terminal().warn(warning)
    return {
        "dry_run": True,
        "settings": plan.record(device).settings,
        "recorded_episodes": list(plan.recorded),
        "promotion_level": promotion_level(plan.loop.verdicts, bool(plan.budgets)),
    }


def summarise(result: dict[str, Any]) -> str:
    if "dry_run" in result:
        return json.dumps(result["settings"], indent=2, ensure_ascii=False) + (
            "\nThe inputs fit together. The rounds would record {recorded_episodes} episodes, and "
            "promote at p < {promotion_level:.2g}.".format(**result)
        )
    lines = [line for found in result["rounds"] for line in _describe_round(found)]
    if result.get("waiting"):
        return "\n".join([*lines, *[""] * bool(lines), *describe_waiting(result["waiting"])])
    outcome = (
        "The proven policy is {policy}."
        if result["promoted"]
        else "Nothing was shown to be better, so keep {policy}."
    )
    if final := result.get("final"):
        lines += ["", "On further scenes, which chose nothing:", describe_scores(final)]
    closing = " It took {real_episodes:,} of {budget:,} real episodes. Open {report} in a browser."
    lines += ["", (outcome + closing).format(**result)]
    return "\n".join(lines + _describe_budgets(result["safety_budgets"]))


def _describe_budgets(checks: dict[str, Any]) -> list[str]:
    return [
        explain_budget(channel, from_plain(BudgetCheck, check, "the result"))
        if check
        else unmeasured_budget(channel)
        for channel, check in checks.items()
    ]


def _describe_round(found: dict[str, Any]) -> list[str]:
    head = f"Round {found['number']}: {'promoted' if found['promoted'] else 'not promoted'}."
    if measured := found["measured"]:
        head += (
            f" Measured {found['measured_before']['success']:.1%} before and "
            f"{measured['success']:.1%} after, over {measured['episodes']} episodes."
        )
        if measured["unsafe"] is not None:
            head += (
                f" Unsafe: {found['measured_before']['unsafe']:.1%} before and "
                f"{measured['unsafe']:.1%} after."
            )
    if imagined := found["imagined"]:
        head += " Imagined {success:.1%}, over {episodes}.".format(**imagined)
    warnings = (f"warning: {text}" for text in found["warnings"])
    details = found["reason"], *_describe_budgets(found["safety_budgets"]), *warnings
    return [head, *(f"  {line}" for line in details)]
