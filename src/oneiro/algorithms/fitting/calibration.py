"""Calibrating the reward and cost models on replays of held-out episodes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from oneiro.core.budgets import ANY
from oneiro.world_model.video.config import CostErrors

FEWEST_OF_EACH = 10
# The cost model is stored in half precision.
ROUNDING_MARGIN = 0.01


def platt_scaling(scores: Tensor, outcomes: Tensor) -> tuple[float, float] | None:
    """The slope and offset that turn [N] scores into the log-odds of their [N] outcomes.

    None with too few of either outcome, or where a higher score is no likelier to succeed.
    """
    successes, failures = int(outcomes.sum()), int((~outcomes).sum())
    if min(successes, failures) < FEWEST_OF_EACH:
        return None
    # Targets short of 0 and 1 keep the slope finite when the scores separate the outcomes.
    targets = torch.where(outcomes, (successes + 1) / (successes + 2), 1 / (failures + 2)).double()
    scores, line = scores.double(), torch.zeros(2, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([line], max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        value = F.binary_cross_entropy_with_logits(line[0] * scores + line[1], targets)
        value.backward()
        return value

    optimizer.step(loss)
    slope, offset = line.tolist()
    return (slope, offset) if slope > 1e-3 else None


def matching_offsets(logits: Tensor, violated: Tensor) -> Tensor:
    """[channels] to add, so that as many episodes violate in imagination as really did.

    A budget is a rate, so it is rates that must agree. Both inputs are [N, channels], and
    `violated` is NaN where unknown. A channel with too few of either outcome gets 0.
    """
    offsets = torch.zeros(logits.shape[1])
    for channel, (scores, real) in enumerate(zip(logits.T, violated.T, strict=True)):
        unsafe, clean = int((real == 1).sum()), int((real == 0).sum())
        if min(unsafe, clean) >= FEWEST_OF_EACH:
            ranked = scores[~real.isnan()].sort(descending=True).values
            offsets[channel] = -ranked[unsafe - 1 : unsafe + 1].mean()
    return offsets


def leniency(logits: Tensor, violated: Tensor, most_false: float) -> float:
    """What to take off every logit, so that at most that share of clean episodes is flagged.

    Both inputs are as for `matching_offsets`. With too few clean episodes it is 0.
    """
    known = ~violated.isnan()
    clean = known.any(dim=1) & ~(violated == 1).any(dim=1)
    ranked = logits.masked_fill(~known, -math.inf)[clean].amax(dim=1).sort(descending=True).values
    allowed = math.floor(most_false * len(ranked) + 1e-9)
    if len(ranked) < FEWEST_OF_EACH or allowed >= len(ranked):
        return 0.0
    return max(0.0, float(ranked[allowed]) + ROUNDING_MARGIN)


def cost_errors(
    channels: Sequence[str], imagined: Tensor, violated: Tensor
) -> tuple[CostErrors, ...]:
    """For any channel and then for each, from [N, channels] flags and what really happened."""
    known, real = ~violated.isnan(), violated == 1
    columns = [
        torch.cat([flags.any(dim=1, keepdim=True), flags], dim=1).T
        for flags in (imagined & known, real, known)
    ]
    return tuple(
        CostErrors(
            name,
            clean=int((counts & ~unsafe).sum()),
            false=int((flagged & ~unsafe).sum()),
            unsafe=int(unsafe.sum()),
            missed=int((unsafe & ~flagged).sum()),
        )
        for name, flagged, unsafe, counts in zip((ANY, *channels), *columns, strict=True)
    )
