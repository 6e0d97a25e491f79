"""What came of `improve`, as text."""

from __future__ import annotations

from typing import Any

from oneiro.cli.scores import describe_scores
from oneiro.cli.waiting import describe_waiting
from oneiro.core.records import from_plain
from oneiro.evaluation.comparison.safety import explain_budget, unmeasured_budget
from oneiro.evaluation.results import BudgetCheck


def describe_rounds(result: dict[str, Any]) -> str:
    lines = [line for found in result["rounds"] for line in _describe_round(found)]
    if result.get("waiting"):
        return "\n".join([*lines, *[""] * bool(lines), *describe_waiting(result["waiting"])])
    outcome = (
        "The proven policy is {policy}."
        if result["promoted"]
        else "Nothing was shown to be better, so keep {policy}."
    )
    if final := result.get("final"):
        lines += [
            "",
            "On held-out scenes that were not used for selection:",
            describe_scores(final),
        ]
    closing = " It took {real_episodes:,} of {budget:,} real episodes. Open {report} in a browser."
    lines += ["", (outcome + closing).format(**result)]
    return "\n".join(lines + _describe_budgets(result["safety_budgets"]))


def _describe_budgets(checks: dict[str, Any]) -> list[str]:
    return [
        explain_budget(channel, from_plain(BudgetCheck, check, "the result"))
        if check
        else unmeasured_budget(channel)
        for channel, check in checks.items()
    ]


def _describe_round(found: dict[str, Any]) -> list[str]:
    head = f"Round {found['number']}: {'promoted' if found['promoted'] else 'not promoted'}."
    if exploring := found.get("exploring"):
        head += " Measured {success:.1%} in {episodes} exploring episodes.".format(**exploring)
    if measured := found["measured"]:
        head += (
            f" Measured {found['measured_before']['success']:.1%} before and "
            f"{measured['success']:.1%} after, over {measured['episodes']} episodes."
        )
        if measured["unsafe"] is not None:
            head += (
                f" Unsafe: {found['measured_before']['unsafe']:.1%} before and "
                f"{measured['unsafe']:.1%} after."
            )
    if imagined := found["imagined"]:
        head += " Imagined {success:.1%}, over {episodes} episodes.".format(**imagined)
    warnings = (f"warning: {text}" for text in found["warnings"])
    details = found["reason"], *_describe_budgets(found["safety_budgets"]), *warnings
    return [head, *(f"  {line}" for line in details)]
