"""`oneiro distill`"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro
from tyro.conf import Positional

from oneiro.api.options import (
    FromRecipe,
    OnDevice,
    Parallel,
    Resumable,
    recipe_settings,
    settings_in,
)
from oneiro.api.terminal import Terminal
from oneiro.core.records import to_plain
from oneiro.fitting.settings import DistillSettings


@dataclass(frozen=True, kw_only=True)
class Args(FromRecipe, Resumable, OnDevice, Parallel, DistillSettings):
    world: Positional[Path]
    """The teacher's folder or Hugging Face id."""
    datasets: Positional[tuple[Path, ...]] = ()
    """LeRobot datasets whose first frames and actions the teacher plays."""
    out: Path
    """The student's folder."""


def defaults(flags: list[str]) -> Args:
    settings = recipe_settings(flags, "distill", DistillSettings)
    return Args(**vars(settings), world=tyro.MISSING, out=tyro.MISSING)


def run(args: Args) -> dict[str, Any]:
    from oneiro.backend.device import pick_device
    from oneiro.fitting.distill import distill

    config = distill(
        args.world,
        args.datasets,
        settings_in(args, DistillSettings),
        args.out,
        pick_device(args.device),
        workers=args.worker_count,
        monitor=Terminal(),
        **args.on_existing,
    )
    return {"world": str(args.out), "fidelity": to_plain(config.fidelity)} | config.fit


def summarise(result: dict[str, Any]) -> str:
    fidelity = result["fidelity"]
    lines = [
        "Distilled {world} from {episodes} imagined episodes.".format(**result),
        "Agreement with the teacher on {rollouts} imagined rollouts from held-out starts:".format(
            **fidelity
        ),
    ]
    for name, who in (("the student", "student"), ("the teacher itself", "teacher")):
        success, order = fidelity[who]["success"], fidelity[who]["order"]
        ranks = "" if order is None else f", {order:.0%} on the order of {fidelity['pairs']} pairs"
        lines.append(f"  {name}: {success:.0%} on success{ranks}")
    verdict = [f"It falls short: {reason}" for reason in fidelity["shortfalls"]]
    return "\n".join(lines + (verdict or ["It keeps up with its teacher."]))
