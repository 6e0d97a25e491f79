"""`oneiro fit world --kind latent`"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import tyro
from tyro.conf import Positional

from oneiro.algorithms.settings import LatentFitSettings
from oneiro.api.options import (
    FromRecipe,
    OnDevice,
    Parallel,
    Resumable,
    recipe_settings,
    settings_in,
)
from oneiro.api.terminal import Terminal


@dataclass(frozen=True, kw_only=True)
class Args(FromRecipe, Resumable, OnDevice, Parallel, LatentFitSettings):
    datasets: Positional[tuple[Path, ...]]
    """LeRobot datasets of one robot. The policy's own episodes, with noise, teach the most."""
    out: Path
    """The world model's folder."""
    kind: Literal["latent"] = "latent"
    """Without it, `fit world` makes a video world model, and has other flags."""


def defaults(flags: list[str]) -> Args:
    settings = recipe_settings(flags, "world", LatentFitSettings)
    return Args(**vars(settings), datasets=tyro.MISSING, out=tyro.MISSING)


def run(args: Args) -> dict[str, Any]:
    from oneiro.algorithms.latent_world import fit_latent_world
    from oneiro.backend.device import pick_device

    config = fit_latent_world(
        args.datasets,
        settings_in(args, LatentFitSettings),
        args.out,
        pick_device(args.device),
        workers=args.worker_count,
        monitor=Terminal(),
        **args.on_existing,
    )
    return {
        "world": str(args.out),
        "kind": "latent",
        "episodes": len(config.episodes),
        "cameras": list(config.spec.cameras),
        "chunk": config.chunk,
        "cost_channels": list(config.spec.cost_channels),
        "policy": config.base and config.base.policy,
    }


def summarise(result: dict[str, Any]) -> str:
    return (
        "Fitted the latent world model {world} to {episodes} episodes, in steps of {chunk} "
        "actions. `oneiro audit {world}` cross-validates it.".format(**result)
    )
