"""Intervals and exact tests for success rates. All are two-sided, at the 5 % level.

scipy.stats takes a second to import, so each function that needs it imports it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

LEVEL = 0.05
POWER = 0.8
Z = NormalDist().inv_cdf(1 - LEVEL / 2)


def wilson_interval(successes: float, episodes: float) -> tuple[float, float]:
    """The counts may be effective ones, and so fractional, which scipy's version refuses."""
    centre = (successes + Z**2 / 2) / (episodes + Z**2)
    spread = math.sqrt(successes * (episodes - successes) / episodes + Z**2 / 4)
    half = Z * spread / (episodes + Z**2)
    return (centre - half if successes else 0.0, centre + half if successes < episodes else 1.0)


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
    from scipy.stats import binom

    return min(1.0, 2 * float(binom.cdf(min(wins, losses), wins + losses, 0.5)))


def chance_of_at_least(count: int, episodes: int, rate: float) -> float:
    """The p-value of the one-sided binomial test."""
    from scipy.stats import binom

    return float(binom.sf(count - 1, episodes, rate))


def unpaired_p_value(successes_a: int, size_a: int, successes_b: int, size_b: int) -> float:
    """Fisher's exact test."""
    from scipy.stats import fisher_exact

    table = [[successes_a, size_a - successes_a], [successes_b, size_b - successes_b]]
    # It can be exactly the level, and a rounding error must not decide the verdict then.
    return float(f"{fisher_exact(table).pvalue:.12g}")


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
    from scipy.stats import binom

    chances = binom.pmf(np.arange(pairs + 1), pairs, min(1.0, win + loss))
    disagreements = np.flatnonzero(chances > 1e-9)
    most_losses = binom.ppf(level / 2, disagreements, 0.5) - 1  # With more, the test is not passed.
    passes = binom.cdf(most_losses, disagreements, loss / (win + loss))
    return float(chances[disagreements] @ passes)


def _student_t(freedom: int) -> float:
    """Its two-sided quantile at our level."""
    from scipy.stats import t

    return float(t.ppf(1 - LEVEL / 2, freedom))
