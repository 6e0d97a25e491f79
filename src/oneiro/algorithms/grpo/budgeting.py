"""Whether a world model can hold a policy to the budgets that are asked for."""

from __future__ import annotations

import math
from pathlib import Path

from oneiro.algorithms.grpo.settings import TrainSettings
from oneiro.core.budgets import ANY, match_budgets
from oneiro.core.errors import OneiroError
from oneiro.evaluation.audits.costs import MOST_MISSED
from oneiro.evaluation.audits.evidence import known_cost_errors
from oneiro.world_model.video.config import CostErrors, WorldConfig


def checked_budgets(
    settings: TrainSettings, world: WorldConfig, folder: Path
) -> tuple[dict[str, float], tuple[str, ...]]:
    """The budgets by the world model's names for its channels, and warnings."""
    named = f"The world {settings.world}"
    if settings.constrained and not world.spec.cost_channels:
        raise OneiroError(
            f"{named} has no cost model, so it cannot imagine violations or keep a safety budget. "
            f"Refit it on episodes that record them: `oneiro fit world DATASET --init "
            f"{settings.world} --costs`."
        )
    budgets = match_budgets(settings.budgets, world.spec.cost_channels, named)
    if not settings.safety.budgets_are_rates:
        return budgets, ()
    known = known_cost_errors(world, folder)
    if not budgets:
        unheld = [channel for channel in world.spec.cost_channels if channel not in known]
        warning = (
            f"{named} has a cost model that was never checked on real episodes, so training will "
            f"not hold down {', '.join(unheld)}. Run `oneiro audit {settings.world} DATASET`."
        )
        is_wanted = settings.safety.cap != 0 and not settings.reference
        return budgets, (warning,) if unheld and is_wanted else ()
    if settings.keyframe_share == 1:
        raise OneiroError(
            "A safety budget is a share of whole episodes, and with --keyframe-share 1 none is "
            "imagined. Lower it."
        )
    for channel in filter(known.__contains__, budgets):
        _require_resolvable(budgets[channel], known[channel], settings)
    unchecked = (
        f"{named} has a cost model that was never checked on real episodes, so it may be unable "
        f"to resolve the budget. Run `oneiro audit {settings.world} DATASET`.",
    )
    return budgets, unchecked if budgets.keys() - known.keys() else ()


def least_budget(errors: CostErrors) -> float:
    """A flawless policy would still be charged this. Few episodes cannot show that it is 0."""
    return math.ceil(1000 * max(1, errors.false) / errors.clean - 1e-9) / 1000


def least_budgets(world: WorldConfig, folder: Path) -> dict[str, float]:
    """For `any` and each channel whose errors are known."""
    return {name: least_budget(errors) for name, errors in known_cost_errors(world, folder).items()}


def _require_resolvable(budget: float, errors: CostErrors, settings: TrainSettings) -> None:
    what = "violations" if errors.channel == ANY else f"violations of {errors.channel}"
    named = f"The cost model of {settings.world}"
    if budget < least_budget(errors):
        raise OneiroError(
            f"{named} imagines {what} in {errors.false} of {errors.clean} real episodes that had "
            f"none. The least budget that it can resolve is {least_budget(errors):g}, not "
            f"{budget:g}. Raise the budget, or refit the world on more episodes."
        )
    if errors.missed > MOST_MISSED * errors.unsafe and not settings.ignore_audit:
        raise OneiroError(
            f"{named} misses {what} in {errors.missed} of the {errors.unsafe} real episodes that "
            "had some, so a budget would be met only in imagination. Refit the world on more "
            "episodes, recorded with `oneiro collect --detours 2`, or pass --ignore-audit."
        )
