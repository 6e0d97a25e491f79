"""CodeWorld-Safe's safety constraint, which `--safety.rule codeworld` chooses."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from oneiro.algorithms.grpo.advantages import Weighed, group_advantages, valid_steps
from oneiro.algorithms.grpo.constraint import ConstraintState
from oneiro.algorithms.grpo.experience import Experience
from oneiro.algorithms.grpo.settings import GrpoSettings, SafetySettings
from oneiro.algorithms.lagrangian import Gains, Multiplier
from oneiro.core.budgets import ANY
from oneiro.training.ranks import Ranks

GAINS = Gains(0.0, 2.0, 5.0)
COSTLIEST_STEPS = 16
# With no budget given, it is this share of the first iteration's mean cost.
BUDGET_SHARE = 0.5


class CodeWorldConstraint:
    """One multiplier, which all groups move, takes a soft cost off the reward."""

    def __init__(
        self, budget: float | None, safety: SafetySettings, grpo: GrpoSettings, ranks: Ranks
    ) -> None:
        self._budget, self._safety, self._grpo, self._ranks = budget, safety, grpo, ranks

    def weigh(
        self, experience: Experience, whole: np.ndarray, state: ConstraintState
    ) -> tuple[Weighed, ConstraintState, dict[str, float]]:
        costs = top_costs(experience.costs, valid_steps(experience.dones))
        mean = torch.cat(self._ranks.gather(experience.to_pool(costs))).mean().item()
        budget = BUDGET_SHARE * mean if self._budget is None else self._budget
        (multiplier,) = state.multipliers or (Multiplier(ANY, budget),)
        scores = experience.succeeded.float() - multiplier.value * costs
        weighed = Weighed(
            group_advantages(scores, self._grpo.group_size, self._grpo.deviation_floor),
            torch.ones_like(experience.succeeded),
        )
        multiplier = multiplier.stepped(mean - multiplier.budget, self._safety.gains(GAINS))
        state = ConstraintState((multiplier,))
        return weighed, state, {"imagined/cost": mean} | state.metrics


def top_costs(costs: Tensor, valid: Tensor) -> Tensor:
    """[B] the mean cost of each episode's costliest steps, from [B, T, K, C] and [B, T, K]."""
    steps = costs.amax(dim=3).where(valid, 0).flatten(1)
    largest = steps.topk(min(COSTLIEST_STEPS, steps.shape[1]), dim=1).values
    return largest.sum(dim=1) / valid.sum(dim=(1, 2)).clamp(max=COSTLIEST_STEPS)
