"""Whether a candidate takes the place of the policy that has been kept so far."""

from __future__ import annotations

from oneiro.evaluation.results import Comparison
from oneiro.evaluation.statistics import LEVEL
from oneiro.evaluation.verdict import explain

# The chance that a whole run promotes any policy that is no better.
FALSE_PROMOTIONS = 0.05


def promotion_level(rounds: int) -> float:
    """The rounds share that chance. Only one side of the two-sided test promotes, hence the 2."""
    return min(LEVEL, 2 * FALSE_PROMOTIONS / rounds)


def decide(comparison: Comparison, rounds: int) -> tuple[bool, str]:
    """Whether to promote, and why."""
    level, evidence = promotion_level(rounds), explain(comparison)
    if comparison.verdict != "better":
        return False, f"The verdict was {comparison.verdict}. {evidence}"
    if comparison.p_value >= level:
        return False, (
            f"{evidence} With {rounds} tries that could be luck, so promotion takes "
            f"p < {level:.2g}."
        )
    return True, evidence
