"""`oneiro.improve`"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tyro.conf import FlagCreatePairsOff, Positional

from oneiro.api.arguments import PathLike
from oneiro.api.calls import command, stated
from oneiro.api.options import OnDevice, Parallel, Resumable, Tracked
from oneiro.api.results import ImproveResult
from oneiro.api.terminal import Terminal
from oneiro.core.records import to_plain
from oneiro.pipeline.resolve import RECIPES, resolve_improve
from oneiro.pipeline.settings import Method
from oneiro.training.tracking import tracking


@dataclass(frozen=True, kw_only=True)
class ImproveOptions(Resumable, OnDevice, Parallel, Tracked):
    recipe: Positional[str | None] = None
    """A TOML file of settings, or the name of a shipped one, such as tabletop. Flags override it.
    None is needed with --env and --policy."""
    out: Path
    """The run's folder. A policy that was shown to be better is left in RUN/policy."""
    method: Method | None = None
    """`residual` learns a bounded correction to a frozen policy, and `finetune` trains the policy's
    own weights. The default is `residual`, unless the recipe has [fit], [keyframes], [distill] or
    [train]."""
    dry_run: FlagCreatePairsOff[bool] = False
    """Check the inputs and print the plan, without spending an episode or writing a run. Inputs on
    Hugging Face are downloaded."""


def improve(
    recipe: PathLike | None = None,
    *,
    out: PathLike,
    env: str | None = None,
    policy: PathLike | None = None,
    **options: Any,
) -> ImproveResult:
    """Collect, fit, train and measure in rounds. `out`/policy exists only after a promotion.

    `options` are the flags of `oneiro improve`, such as `budget`, `method` and `resume`. A dict
    overrides a recipe's table, as in `residual={"train": {"iterations": 100}}`.
    """
    from oneiro.backend.device import pick_device
    from oneiro.pipeline.improve import improve as run_pipeline

    given = options | stated(recipe=recipe, env=env, policy=policy) | {"out": out}
    with command(ImproveOptions, given, *RECIPES.values()) as (args, overrides):
        overrides |= stated(method=args.method)
        settings = resolve_improve(args.out, args.recipe, overrides, args.resume)
        project, monitor = None if args.dry_run else args.wandb, Terminal()
        with tracking(project, args.out, to_plain(settings), monitor):
            summary = run_pipeline(
                settings,
                args.out,
                pick_device(args.device),
                source=args.recipe or "the flags",
                workers=args.worker_count,
                dry_run=args.dry_run,
                monitor=monitor,
                **args.on_existing,
            )
    return ImproveResult(summary)
