"""`oneiro improve`"""

from __future__ import annotations

import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import tyro
from tyro.conf import FlagCreatePairsOff, Positional

from oneiro.cli.options import OnDevice, Parallel, Resumable, settings_in
from oneiro.cli.rounds import describe_plan, describe_rounds
from oneiro.cli.terminal import Terminal
from oneiro.pipeline.finetune.settings import FinetuneFlags, FinetuneOnlyFlags
from oneiro.pipeline.residual.settings import ResidualFlags
from oneiro.pipeline.resolve import resolve_improve
from oneiro.pipeline.settings import Method


@dataclass(frozen=True, kw_only=True)
class Args(Resumable, OnDevice, Parallel, FinetuneOnlyFlags, ResidualFlags):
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
    given = {"method": args.method} | ({"env": args.env} if args.env else {})
    recipe = resolve_improve(args.out, recipe=args.recipe, overrides=given, resume=args.resume)
    flags = FinetuneFlags if recipe.method == "finetune" else ResidualFlags
    return Args(**vars(settings_in(recipe, flags)), out=tyro.MISSING)


def run(args: Args) -> dict[str, Any]:
    from oneiro.backend.device import pick_device
    from oneiro.pipeline.improve import improve

    own = {
        field.name
        for field in fields(FinetuneFlags if args.method == "finetune" else ResidualFlags)
    }
    given = {
        field.name: getattr(args, field.name)
        for field in (*fields(ResidualFlags), *fields(FinetuneOnlyFlags))
        if field.name in own or getattr(args, field.name) != field.default
    }
    settings = resolve_improve(args.out, recipe=args.recipe, overrides=given, resume=args.resume)
    return improve(
        settings, args.out, pick_device(args.device), source=args.recipe or "the flags",
        workers=args.worker_count, dry_run=args.dry_run, monitor=Terminal(), **args.on_existing,
    )  # fmt: skip


def summarise(result: dict[str, Any]) -> str:
    if "dry_run" not in result:
        return describe_rounds(result)
    if result["settings"]["method"] == "residual":
        return describe_plan(result)
    return json.dumps(result["settings"], indent=2, ensure_ascii=False) + (
        "\nThe inputs fit together. The rounds would record {recorded_episodes} episodes, and "
        "promote at p < {promotion_level:.2g}.".format(**result)
    )
