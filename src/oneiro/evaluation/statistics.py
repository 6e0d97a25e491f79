"""Intervals and exact tests for success rates. All are two-sided, at the 5 % level."""

from __future__ import annotations

import math
from statistics import NormalDist

LEVEL = 0.05
POWER = 0.8
Z = NormalDist().inv_cdf(1 - LEVEL / 2)


def wilson_interval(successes: int, episodes: int) -> tuple[float, float]:
    centre = (successes + Z**2 / 2) / (episodes + Z**2)
    spread = math.sqrt(successes * (episodes - successes) / episodes + Z**2 / 4)
    half = Z * spread / (episodes + Z**2)
    return (centre - half if successes else 0.0, centre + half if successes < episodes else 1.0)


def rate_interval(rate: float, episodes: int) -> tuple[float, float]:
    """Wilson's, for a log that keeps the rate and not the count."""
    return wilson_interval(round(rate * episodes), episodes)


def paired_p_value(wins: int, losses: int) -> float:
    """McNemar's exact test. Between equal policies, each disagreement is a coin toss."""
    tosses = wins + losses
    log_tail = (_log_choose(tosses, k) - tosses * math.log(2) for k in range(min(wins, losses) + 1))
    return min(1.0, 2 * sum(map(math.exp, log_tail)))


def unpaired_p_value(successes_a: int, size_a: int, successes_b: int, size_b: int) -> float:
    """Fisher's exact test."""
    total = successes_a + successes_b

    def chance(in_a: int) -> float:
        ways = _log_choose(size_a, in_a) + _log_choose(size_b, total - in_a)
        return math.exp(ways - _log_choose(size_a + size_b, total))

    seen = chance(successes_a) * (1 + 1e-7)  # Equal chances may differ by rounding.
    chances = map(chance, range(max(0, total - size_b), min(size_a, total) + 1))
    return min(1.0, sum(value for value in chances if value <= seen))


def episodes_to_settle(gap: float, null_variance: float, variance: float) -> int | None:
    """Episodes of each policy that would show a true `gap` four times in five.

    The variances are those of one episode's difference, without the gap and with it.
    """
    if gap == 0:
        return None
    reach = Z * math.sqrt(null_variance) + NormalDist().inv_cdf(POWER) * math.sqrt(variance)
    # Exact tests are stricter than the normal approximation; the last term allows for that.
    return math.ceil((reach / gap) ** 2 + 2 / abs(gap))


def _log_choose(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)
