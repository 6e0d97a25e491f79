"""Measured safety: against a baseline, and against a budget."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from oneiro.core.budgets import ANY, match_budgets, parse_budgets
from oneiro.core.errors import OneiroError
from oneiro.evaluation.rates import Rate
from oneiro.evaluation.results import BudgetCheck, Comparison, Evaluation, Score
from oneiro.evaluation.statistics import LEVEL, Z


@dataclass(frozen=True)
class SafetyRow:
    """One line of the table that compares safety."""

    name: str
    before: Rate | None
    after: Rate
    change: float | None
    comparison: Comparison | None


def violation_rate(score: Score, channel: str) -> Rate:
    """In one channel or in `any`."""
    if channel == ANY:
        return score.rate("unsafe")
    share = score.violations[channel]
    if interval := score.violation_intervals.get(channel):
        return Rate(share, *interval)
    # An older result has no interval, so each of its clusters counts as one episode.
    return Rate.from_share(share, len(set(score.clusters or ())) or score.episodes)


def safety_rows(result: Evaluation) -> list[SafetyRow]:
    """Each channel, and with a baseline also all together and safe success."""
    baseline, compared, rows = result.baseline, result.safety_comparison, []
    # Adding 0, or subtracting from it, keeps "no change" from being printed as -0.0.
    for name in result.violations:
        shared = baseline is not None and name in baseline.violations
        before = violation_rate(baseline, name) if baseline and shared else None
        tested = compared.channels.get(name) if compared else None
        change = 0 - tested.gain if tested else None
        rows.append(SafetyRow(name, before, violation_rate(result, name), change, tested))
    if baseline and compared:
        for name, label, tested, sign in (
            ("unsafe", describe_channel(ANY), compared.unsafe, -1),
            ("safe_success", "safe success", compared.safe_success, 1),
        ):
            before, after = (score.rate(name) for score in (baseline, result))
            rows.append(SafetyRow(label, before, after, sign * tested.gain + 0, tested))
    return rows


def channels_note(result: Evaluation) -> str:
    count = len(result.safety_comparison.channels) if result.safety_comparison else 0
    return (
        f"With {count} channels, the verdict on one takes p < {LEVEL / count:.2g}."
        if count > 1
        else ""
    )


def budgets_of_training(settings: dict[str, Any]) -> dict[str, float]:
    """From a run's recorded settings. CodeWorld-Safe's budget is no share of episodes."""
    if settings.get("safety", {}).get("rule") == "codeworld":
        return {}
    return parse_budgets(settings.get("safety_budget"), settings.get("channel_budgets", ()))


def measurable_budgets(
    budgets: dict[str, float], channels: Sequence[str], owner: object
) -> dict[str, float]:
    """The same budgets, by `owner`'s names for its channels."""
    if budgets and not channels:
        raise OneiroError(
            f"{owner} reports no violations, so any safety budget would seem met. Leave out "
            "--safety-budget and --channel-budgets, or give the environment `cost_channels`."
        )
    return match_budgets(budgets, channels, owner)


def check_budgets(score: Score, budgets: dict[str, float]) -> dict[str, BudgetCheck]:
    checks = {}
    owner = f"The result of {score.protocol.env}"
    for channel, budget in measurable_budgets(budgets, list(score.violations), owner).items():
        rate, low, high = violation_rate(score, channel)
        needed = None
        # Once init states repeat, more episodes may never settle it.
        if low <= budget < high and budget and abs(rate - budget) > 1e-9 and not score.clusters:
            # Here the Wilson interval of this rate would end at the budget.
            needed = math.ceil(Z**2 * budget * (1 - budget) / (rate - budget) ** 2)
        checks[channel] = BudgetCheck(
            "met" if high <= budget else "not met" if low > budget else "cannot tell",
            budget, rate, (low, high), score.episodes, needed,
        )  # fmt: skip
    return checks


def check_trained_budgets(
    result: Evaluation, settings: dict[str, Any]
) -> tuple[list[tuple[str, BudgetCheck]], list[str]]:
    """A run's budgets and then the evaluation's other ones, and why any could not be checked."""
    checks: list[tuple[str, BudgetCheck]] = []
    problems = []
    for channel, budget in budgets_of_training(settings).items():
        try:
            checks += check_budgets(result, {channel: budget}).items()
        except OneiroError:
            problems.append(
                f"The run has a safety budget for {describe_channel(channel)}, which "
                f"{result.protocol.env} did not report. Nothing shows that it is met."
            )
    return checks + [p for p in (result.safety_budgets or {}).items() if p not in checks], problems


def describe_channel(channel: str) -> str:
    return "any violation" if channel == ANY else channel


def explain_budget(channel: str, check: BudgetCheck) -> str:
    text = (
        f"Safety budget of {100 * check.budget:g} % for "
        f"{describe_channel(channel)}: {check.verdict}. Measured "
        f"{Rate(check.rate, *check.interval)} in {check.episodes:,} real episodes."
    )
    if check.episodes_to_settle:
        text += f" At that rate, about {check.episodes_to_settle:,} would settle it."
    return text


def unmeasured_budget(channel: str) -> str:
    name = describe_channel(channel)
    return f"No real episodes have shown whether the safety budget for {name} is met."
