"""The part of a page that is about violations."""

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
from oneiro.report.chart import safety_charts
from oneiro.report.clips import violation_clips
from oneiro.report.rendering import svg_uri


def safety_facts(
    evaluation: Path | None,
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
    charts = safety_charts(rows, trained_for or budgets)
    return {
        "rows": safety_rows(result) if result else [],
        "note": channels_note(result) if result else "",
        "budgets": [(check.verdict, explain_budget(channel, check)) for channel, check in checks],
        "problems": problems,
        "charts": {title: svg_uri(chart) for title, chart in charts.items()},
        "clips": violation_clips(evaluation, result) if evaluation else [],
    }
