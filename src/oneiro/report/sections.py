"""What both kinds of page say about violations, and about what a residual changes."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from oneiro.evaluation.comparison.safety import (
    budgets_of_training,
    channels_note,
    check_trained_budgets,
    explain_budget,
    safety_rows,
    unmeasured_budget,
)
from oneiro.evaluation.results import Evaluation
from oneiro.policies.folders import own_config
from oneiro.report.chart import changes_chart, safety_charts


def safety_facts(
    result: Evaluation | None,
    settings: dict[str, Any],
    rows: list[dict[str, Any]],
    trained_for: dict[str, float] | None = None,
) -> dict[str, Any]:
    """`settings` and `rows` are those of the training, and its log.

    `trained_for` holds the budgets of a round that tightened them.
    """
    budgets = budgets_of_training(settings)
    checks, problems = check_trained_budgets(result, settings) if result else ([], [])
    if result is None:
        problems = list(map(unmeasured_budget, budgets))
    return {
        "rows": safety_rows(result) if result else [],
        "note": channels_note(result) if result else "",
        "budgets": [(check.verdict, explain_budget(channel, check)) for channel, check in checks],
        "problems": problems,
        "charts": safety_charts(rows, trained_for or budgets),
    }


def residual_facts(policy: Path) -> dict[str, Any] | None:
    """None for any other policy."""
    config = own_config(policy)
    if not (config and config.residual):
        return None
    residual = config.residual
    return {
        "actions": residual.changes,
        "chart": changes_chart(residual.changes),
        "chunk": residual.chunk,
        "base_chunk": residual.base.chunk,
    }
