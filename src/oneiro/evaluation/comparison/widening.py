"""Intervals for trials that were free to stop early."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, TypeVar

from oneiro.evaluation.results import Rates, Score
from oneiro.evaluation.statistics import wilson_interval

# Trials tend to stop on a streak, so that a plain 95 % interval covers as little as 89 %.
# Counting each episode as this much of one restores it: see benchmarks/sequential_trials.py.
EPISODE_WEIGHT = 2 / 3

AnyRates = TypeVar("AnyRates", bound=Rates)


def widened(score: Score) -> Score:
    tasks = score.tasks and {name: _widened(rates) for name, rates in score.tasks.items()}
    return replace(_widened(score), tasks=tasks)


def _widened(rates: AnyRates) -> AnyRates:
    episodes = EPISODE_WEIGHT * rates.episodes

    def around(share: float, interval: tuple[float, ...]) -> tuple[float, ...]:
        """Clusters may have made it wider still."""
        low, high = wilson_interval(share * episodes, episodes)
        return min(low, interval[0]), max(high, interval[1])

    changed: dict[str, Any] = {
        f"{name}_interval": around(getattr(rates, name), rates.rate(name).interval)
        for name in ("success", "unsafe", "safe_success")
    }
    channels = {
        name: around(rates.violations[name], interval)
        for name, interval in rates.violation_intervals.items()
    }
    return replace(rates, violation_intervals=channels, **changed)
