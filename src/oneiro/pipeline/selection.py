"""The rule of [selection]: which baseline to clone next, given how the earlier ones measured."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import geometric_mean

from oneiro.evaluation.rounds import Clone


def next_clone(tried: Sequence[Clone], most_success: float) -> tuple[int, int]:
    """Its demonstrations and optimiser steps. None of those `tried` was in range.

    Fewer demonstrations cannot make a baseline weak enough, since one may solve a task. Fewer
    steps always can, so this bisects them.
    """
    last = tried[-1]
    if last.success is None:
        return last.demonstrations + 1, last.steps
    rates = {clone.steps: clone.success for clone in tried if clone.success is not None}
    strong = [steps for steps, rate in rates.items() if rate > most_success]
    weak = [steps for steps in rates if steps not in strong]
    if not strong:
        return last.demonstrations + 1, 2 * last.steps
    if not weak:
        return last.demonstrations, max(1, last.steps // 2)
    return last.demonstrations, round(geometric_mean([max(weak), min(strong)]))
