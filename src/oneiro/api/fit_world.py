"""`oneiro.fit_world`"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tyro.conf import Positional

from oneiro.algorithms.fitting.settings import WorldFitSettings
from oneiro.algorithms.residual.settings import LatentFitSettings
from oneiro.api.arguments import PathLike, Several
from oneiro.api.calls import command, on_every_rank, require_flags_of, with_several
from oneiro.api.options import FromRecipe, OnDevice, Parallel, Resumable
from oneiro.api.results import FitWorldResult
from oneiro.api.terminal import Terminal
from oneiro.config.resolve import Table, resolve_settings
from oneiro.core.records import to_plain


@dataclass(frozen=True, kw_only=True)
class FitWorldOptions(FromRecipe, Resumable, OnDevice, Parallel):
    datasets: Positional[tuple[Path, ...]]
    """LeRobot datasets of one robot, with successes and failures."""
    out: Path
    """The world model's folder."""
    kind: Literal["video", "latent"] = "video"
    """`latent` is for the residual method, and `video` for fine-tuning."""


def fit_world(
    *datasets: Several, out: PathLike, kind: Literal["video", "latent"] = "video", **options: Any
) -> FitWorldResult:
    """Fit a video or a latent world model to `datasets`, and save it in `out`.

    `options` are the flags of `oneiro fit world`, such as `recipe`, `init` and `minutes` for a
    video model, or `policy` and `encoder` for a latent one.
    """
    given = with_several("datasets", datasets, options) | {"out": out, "kind": kind}
    with command(FitWorldOptions, given, WorldFitSettings, LatentFitSettings) as (args, overrides):
        fit = _fit_latent if args.kind == "latent" else _fit_video
        return FitWorldResult({"world": str(args.out)} | fit(args, overrides))


def _fit_latent(args: FitWorldOptions, overrides: Table) -> Table:
    from oneiro.algorithms.residual.latent_world import fit_latent_world
    from oneiro.backend.device import pick_device

    require_flags_of(LatentFitSettings, overrides, "`fit world --kind latent`")
    config = fit_latent_world(
        args.datasets,
        resolve_settings(LatentFitSettings, "world", recipe=args.recipe, overrides=overrides),
        args.out,
        pick_device(args.device),
        workers=args.worker_count,
        monitor=Terminal(),
        **args.on_existing,
    )
    return {
        "kind": "latent",
        "episodes": len(config.episodes),
        "cameras": list(config.spec.cameras),
        "chunk": config.chunk,
        "cost_channels": list(config.spec.cost_channels),
        "policy": config.base and config.base.policy,
    }


def _fit_video(args: FitWorldOptions, overrides: Table) -> Table:
    from oneiro.algorithms.fitting.proposed import with_proposal
    from oneiro.algorithms.fitting.world import fit_world as fit

    require_flags_of(WorldFitSettings, overrides, "`fit world --kind video`")
    settings = resolve_settings(
        WorldFitSettings, "world", recipe=args.recipe, overrides=overrides, defaults=_defaults
    )
    resumed = args.out if args.resume else None
    with on_every_rank(args.device) as (ranks, monitor):
        config = fit(
            args.datasets,
            with_proposal(settings, args.datasets, resumed, monitor),
            args.out,
            ranks,
            workers=args.worker_count,
            monitor=monitor,
            **args.on_existing,
        )
    return {"violations": to_plain(config.costs)["errors"]} | config.fit


def _defaults(table: Table) -> Table:
    """Those of the pretrained init. Values of the wrong type are refused later."""
    from oneiro.algorithms.fitting.pretrained import PretrainedInit

    init, rank = table.get("init"), str(table.get("adapter_rank"))
    if not isinstance(init, str):
        return {}
    return PretrainedInit(Path(init)).defaults(int(rank) if rank.isdecimal() else None)
