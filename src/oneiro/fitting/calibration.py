"""Making the head's probabilities mean what they say (Platt's scaling)."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

FEWEST_OF_EACH = 10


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
