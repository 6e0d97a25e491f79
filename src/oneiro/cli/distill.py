"""`oneiro distill`"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tyro.conf import Positional

from oneiro.algorithms.fitting.settings import DistillSettings, student_defaults
from oneiro.api.calls import command
from oneiro.api.options import FromRecipe, OnDevice, Parallel, Resumable
from oneiro.api.results import Result
from oneiro.api.terminal import Terminal
from oneiro.config.resolve import resolve_settings
from oneiro.core.migrations import earlier_distill_defaults
from oneiro.core.records import to_plain


@dataclass(frozen=True, kw_only=True)
class Args(FromRecipe, Resumable, OnDevice, Parallel):
    world: Positional[Path]
    """The teacher's folder or Hugging Face id."""
    datasets: Positional[tuple[Path, ...]] = ()
    """LeRobot datasets whose first frames and actions the teacher plays."""
    out: Path
    """The student's folder."""


def distill(**given: Any) -> Result:
    from oneiro.algorithms.fitting.distill import distill as fit_student
    from oneiro.algorithms.fitting.job import stored_settings
    from oneiro.backend.device import pick_device

    with command(Args, given, DistillSettings) as (args, overrides):
        stored = earlier_distill_defaults(stored_settings(args.out)) if args.resume else None
        settings = resolve_settings(
            DistillSettings, "distill", recipe=args.recipe, overrides=overrides, stored=stored,
            defaults=student_defaults,
        )  # fmt: skip
        config = fit_student(
            args.world,
            args.datasets,
            settings,
            args.out,
            pick_device(args.device),
            workers=args.worker_count,
            monitor=Terminal(),
            **args.on_existing,
        )
    return Result({"world": str(args.out), "fidelity": to_plain(config.fidelity)} | config.fit)


FUNCTION = distill
SETTINGS = {"options": DistillSettings}
ESSENTIAL = "policy", "recipe", "minutes", "rollouts", "resume", "overwrite", "device"


def summarise(result: dict[str, Any]) -> str:
    fidelity = result["fidelity"]
    lines = [
        "Distilled {world} from {episodes} imagined episodes.".format(**result),
        "Agreement with the teacher on {rollouts} rollouts from held-out initial states:".format(
            **fidelity
        ),
    ]
    for name, who in (("the student", "student"), ("the teacher itself", "teacher")):
        success, order = fidelity[who]["success"], fidelity[who]["order"]
        ranks = "" if order is None else f", {order:.0%} on the order of {fidelity['pairs']} pairs"
        lines.append(f"  {name}: {success:.0%} on success{ranks}")
    verdict = [f"It falls short: {reason}" for reason in fidelity["shortfalls"]]
    return "\n".join(lines + (verdict or ["It keeps up with its teacher."]))
