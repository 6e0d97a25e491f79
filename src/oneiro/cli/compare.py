"""`oneiro compare`"""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tyro.conf import Positional

from oneiro.cli.options import Printing, settings_in
from oneiro.cli.scores import describe_scores
from oneiro.evaluation.results import Score, read_evaluation
from oneiro.evaluation.safety import check_budgets
from oneiro.evaluation.settings import BudgetSettings
from oneiro.evaluation.verdict import judge


@dataclass(frozen=True, kw_only=True)
class Args(Printing, BudgetSettings):
    baseline: Positional[Path]
    """A result of `eval`: its folder, or its JSON."""
    new: Positional[Path]
    """The result that the verdict is about."""


def run(args: Args) -> dict[str, Any]:
    # Either result may have had a baseline of its own, which does not count here.
    baseline, new = (settings_in(read_evaluation(p), Score) for p in (args.baseline, args.new))
    budgets = check_budgets(new, args.budgets) or None
    return replace(judge(new, baseline), safety_budgets=budgets).to_json()


def summarise(result: dict[str, Any]) -> str:
    return describe_scores(result)
