"""Intervals and exact tests for success rates. All are two-sided, at the 5 % level."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

LEVEL = 0.05
POWER = 0.8
Z = NormalDist().inv_cdf(1 - LEVEL / 2)


def wilson_interval(successes: float, episodes: float) -> tuple[float, float]:
    centre = (successes + Z**2 / 2) / (episodes + Z**2)
    spread = math.sqrt(successes * (episodes - successes) / episodes + Z**2 / 4)
    half = Z * spread / (episodes + Z**2)
    return (centre - half if successes else 0.0, centre + half if successes < episodes else 1.0)


def rate(flags: Sequence[bool]) -> tuple[float | None, tuple[float, ...] | None]:
    if not flags:
        return None, None
    return sum(flags) / len(flags), wilson_interval(sum(flags), len(flags))


def rate_interval(rate: float, episodes: int) -> tuple[float, float]:
    """Wilson's, for a log that keeps the rate and not the count."""
    return wilson_interval(round(rate * episodes), episodes)


def effective_episodes(flags: np.ndarray, clusters: Sequence[int] | None) -> float:
    """How many independent episodes would tell as much as these [N], which come in clusters.

    It lies between what the clusters are worth if each always ends alike, and N.
    """
    if clusters is None:
        return len(flags)
    sizes, hits = cluster_sums(np.ones(len(flags)), clusters), cluster_sums(flags, clusters)
    episodes, count, rate = len(flags), len(sizes), flags.mean()
    fewest = episodes**2 / (sizes**2).sum()
    if count == 1 or rate in (0, 1):
        return float(fewest)
    variance = ((hits - rate * sizes) ** 2).sum() / episodes**2 * count / (count - 1)
    # Few clusters give a noisy variance, which Student's t allows for (Korn and Graubard, 1998).
    variance *= (_student_t(count - 1) / Z) ** 2
    return float(np.clip(rate * (1 - rate) / max(variance, 1e-12), fewest, episodes))


def clustered_interval(flags: np.ndarray, clusters: Sequence[int] | None) -> tuple[float, float]:
    if clusters is None:
        return wilson_interval(int(flags.sum()), len(flags))
    worth = effective_episodes(flags, clusters)
    return wilson_interval(float(flags.mean()) * worth, worth)


def cluster_sums(values: np.ndarray, clusters: Sequence[int]) -> np.ndarray:
    return np.bincount(np.unique(clusters, return_inverse=True)[1], values)


def clustered_p_value(gains: np.ndarray) -> float:
    """The exact sign-flip test on each cluster's wins less its losses. For ones it is McNemar's."""
    sizes = np.abs(gains[gains != 0]).astype(int)
    # The chances of each sum of the sizes that come up positive, as far as the observed tail.
    chances = np.zeros((sizes.sum() - abs(int(gains.sum()))) // 2 + 1)
    chances[0] = 1
    for size in sizes:
        chances[size:] += chances[:-size].copy()
        chances /= 2
    return min(1.0, 2 * float(chances.sum()))


def paired_p_value(wins: int, losses: int) -> float:
    """McNemar's exact test. Between equal policies, each disagreement is a coin toss."""
    tosses = wins + losses
    log_tail = (_log_choose(tosses, k) - tosses * math.log(2) for k in range(min(wins, losses) + 1))
    return min(1.0, 2 * sum(map(math.exp, log_tail)))


def chance_of_at_least(count: int, episodes: int, rate: float) -> float:
    """The binomial tail, for a rate strictly between 0 and 1."""
    logs = (
        _log_choose(episodes, k) + k * math.log(rate) + (episodes - k) * math.log1p(-rate)
        for k in range(count, episodes + 1)
    )
    return min(1.0, sum(map(math.exp, logs)))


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


def paired_power(pairs: int, win: float, loss: float, level: float = LEVEL) -> float:
    """The chance that `paired_p_value` calls the new policy better, from those of one pair."""
    log_factorials = np.concatenate([[0], np.log(np.arange(1, pairs + 1)).cumsum()])

    def binomial(tosses: int, chance: float) -> np.ndarray:
        heads, chance = np.arange(tosses + 1), min(max(chance, 1e-12), 1 - 1e-12)
        ways = log_factorials[tosses] - log_factorials[heads] - log_factorials[tosses - heads]
        return np.exp(ways + heads * math.log(chance) + (tosses - heads) * math.log1p(-chance))

    power = 0.0
    for disagreements, chance in enumerate(binomial(pairs, win + loss)):
        if chance > 1e-9:
            few_losses = 2 * binomial(disagreements, 0.5).cumsum() < level
            power += chance * binomial(disagreements, loss / (win + loss))[few_losses].sum()
    return float(power)


def _log_choose(n: int, k: int) -> float:
    return math.lgamma(n + 1) - math.lgamma(k + 1) - math.lgamma(n - k + 1)


def _student_t(freedom: int) -> float:
    """Its quantile at our level, by the Cornish-Fisher series: within 1 % from 3 degrees on."""
    terms = (
        (Z**3 + Z) / 4,
        (5 * Z**5 + 16 * Z**3 + 3 * Z) / 96,
        (3 * Z**7 + 19 * Z**5 + 17 * Z**3 - 15 * Z) / 384,
    )
    return Z + sum(term / freedom**power for power, term in enumerate(terms, start=1))
