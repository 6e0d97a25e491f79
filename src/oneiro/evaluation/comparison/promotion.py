"""Whether a candidate takes the place of the policy that has been kept so far."""

from __future__ import annotations

from collections.abc import Collection

from oneiro.evaluation.comparison.verdict import (
    describe_p,
    explain,
    safely_better,
    safety_warning,
    task_warnings,
)
from oneiro.evaluation.results import Evaluation
from oneiro.evaluation.statistics import LEVEL

# The family-wise error rate: the chance that a whole run promotes any policy that is no better.
FALSE_PROMOTIONS = 0.05


def measured_rounds(rounds: int, scouting: Collection[int]) -> list[int]:
    """The last is always among them, so that a run with fewer rounds than its recipe ends too."""
    return [number for number in range(1, rounds) if number not in scouting] + [rounds]


def promotion_level(rounds: int, budgeted: bool = False) -> float:
    """All tests share that chance. Only one side of a two-sided test promotes, hence the 2."""
    return min(LEVEL, 2 * FALSE_PROMOTIONS / _tests(rounds, budgeted))


def decide(result: Evaluation, rounds: int, budgeted: bool = False) -> tuple[bool, str]:
    """Whether to promote, and why. With a safety budget, safety can earn it as success can."""
    assert result.comparison is not None
    success, safety = result.comparison, result.safety_comparison
    level, evidence = promotion_level(rounds, budgeted), explain(success)
    # A veto only lowers that chance, so it takes no share.
    if vetoes := " ".join(filter(None, [safety_warning(result), *task_warnings(result)])):
        return False, f"{vetoes} The verdict on success was {success.verdict}. {evidence}"
    # Why each way to promotion is open, and its p-value.
    ways = [(evidence, success.p_value)] if success.verdict == "better" else []
    if budgeted and safety and safely_better(result):
        safer = (
            f"Unsafe episodes fell by {100 * safety.unsafe.gain:.1f} points "
            f"({describe_p(safety.unsafe)}), and safe success rose by "
            f"{100 * safety.safe_success.gain:.1f} ({describe_p(safety.safe_success)}). "
            f"The verdict on success was {success.verdict}."
        )
        # Both must hold, so together they are one test at the larger p-value.
        ways.append((safer, max(safety.unsafe.p_value, safety.safe_success.p_value)))
    if not ways:
        reason = f"The verdict was {success.verdict}. {evidence}"
        if budgeted:
            reason += " Nor were both safety and safe success measurably better."
        return False, reason
    if passed := [reason for reason, p_value in ways if p_value < level]:
        return True, passed[0]
    return False, (
        f"{' '.join(reason for reason, _ in ways)} With {_tests(rounds, budgeted)} tests that "
        f"could be luck, so promotion takes p < {level:.2g}."
    )


def _tests(rounds: int, budgeted: bool) -> int:
    return rounds * (2 if budgeted else 1)
