"""The rule of [selection]: which baseline to clone next, and which of the clones to take."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import geometric_mean

from oneiro.evaluation.rounds import Clone
from oneiro.pipeline.settings import SelectionSettings

# Success can leap with a single step, so that no clone at all falls within the range.
TOLERANCE = 0.1


def nearest_clone(tried: Sequence[Clone], settings: SelectionSettings) -> int | None:
    """The number of the one nearest to the range, from 1. None if all are far from it."""
    low, high = settings.success
    misses = {
        number: round(max(low - clone.success, clone.success - high), 6)
        for number, clone in enumerate(tried, start=1)
        if clone.success is not None and clone.episodes == settings.episodes
    }
    near = [number for number, miss in misses.items() if miss <= TOLERANCE]
    return min(near, key=misses.__getitem__, default=None)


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
    steps = round(geometric_mean([max(weak), min(strong)])) if weak else max(1, last.steps // 2)
    while steps in rates:  # The same steps would give the same clone.
        steps += 1
    return last.demonstrations, steps
