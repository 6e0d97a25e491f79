"""Whether a world model can hold a policy to the budgets that are asked for."""

from __future__ import annotations

import math
from pathlib import Path
from typing import NamedTuple

from oneiro.algorithms.grpo.settings import TrainSettings
from oneiro.core.budgets import ANY, match_budgets
from oneiro.core.errors import OneiroError
from oneiro.evaluation.audits.costs import MOST_MISSED
from oneiro.evaluation.audits.evidence import known_cost_errors
from oneiro.world_model.video.config import CostErrors, WorldConfig


class Budgets(NamedTuple):
    given: dict[str, float]
    """By the world model's names for its channels."""
    least: dict[str, float]
    """What the cost model can resolve, in `any` and each channel whose errors are known."""
    warnings: tuple[str, ...]


def checked_budgets(settings: TrainSettings, world: WorldConfig, folder: Path) -> Budgets:
    named = f"The world {settings.world}"
    if settings.constrained and not world.spec.cost_channels:
        raise OneiroError(
            f"{named} has no cost model, so it cannot imagine violations or keep a safety budget. "
            f"Refit it on episodes that record them: `oneiro fit world DATASET --init "
            f"{settings.world} --costs`."
        )
    given = match_budgets(settings.budgets, world.spec.cost_channels, named)
    if not settings.safety.budgets_are_rates:
        return Budgets(given, {}, ())
    known = known_cost_errors(world, folder)
    if given and settings.keyframe_share == 1:
        raise OneiroError(
            "A safety budget is a share of whole episodes, and with --keyframe-share 1 none is "
            "imagined. Lower it."
        )
    for channel, budget in given.items():
        if channel in known:
            _require_resolvable(budget, known[channel], settings)

    least = least_budgets(known)
    unchecked = [channel for channel in world.spec.cost_channels if channel not in known]
    if given.keys() - known.keys():
        consequence = "it may be unable to resolve the budget"
    elif unchecked and not given and settings.safety.cap != 0 and not settings.reference:
        consequence = f"training will not hold down {', '.join(unchecked)}"
    else:
        return Budgets(given, least, ())
    warning = (
        f"{named} has a cost model that was never checked on real episodes, so {consequence}. "
        f"Run `oneiro audit {settings.world} DATASET`."
    )
    return Budgets(given, least, (warning,))


def least_budget(errors: CostErrors) -> float:
    """A flawless policy would still be charged this. Few episodes cannot show that it is 0."""
    return math.ceil(1000 * max(1, errors.false) / errors.clean - 1e-9) / 1000


def least_budgets(known: dict[str, CostErrors]) -> dict[str, float]:
    """For `any` and each channel whose errors are known."""
    return {name: least_budget(errors) for name, errors in known.items()}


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
