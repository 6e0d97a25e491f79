"""`oneiro.compare`"""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tyro.conf import Positional

from oneiro.api.arguments import PathLike
from oneiro.api.calls import command
from oneiro.api.options import settings_in
from oneiro.api.results import EvaluationResult
from oneiro.core.errors import OneiroError
from oneiro.core.hub import is_hub_id
from oneiro.evaluation.comparison.safety import check_budgets
from oneiro.evaluation.comparison.verdict import with_verdict
from oneiro.evaluation.results import Evaluation, Score, read_evaluation
from oneiro.evaluation.settings import BudgetSettings


@dataclass(frozen=True, kw_only=True)
class CompareOptions(BudgetSettings):
    baseline: Positional[Path]
    """A result of `eval`: its folder, or its JSON. Or a labelled dataset of the policy's trials."""
    new: Positional[Path]
    """The result or dataset that the verdict is about."""
    schedule: Path | None = None
    """The file of `oneiro schedule` by which both datasets were recorded. It pairs them."""


def compare(baseline: PathLike, new: PathLike, **options: Any) -> EvaluationResult:
    """Give the verdict on `new` against `baseline`: two saved evaluations, or labelled datasets.

    `options` are the flags of `oneiro compare`, such as `schedule` and `safety_budget`.
    """
    with command(CompareOptions, options | {"baseline": baseline, "new": new}) as (args, _):
        result = _compared(args)
        checks = check_budgets(result, args.budgets)
    return EvaluationResult(replace(result, safety_budgets=checks or None).to_json())


def _compared(args: CompareOptions) -> Evaluation:
    from oneiro.data.dataset import is_dataset
    from oneiro.evaluation.comparison.datasets import compare_datasets

    paths = args.baseline, args.new
    datasets = [path for path in paths if is_hub_id(path) or is_dataset(path)]
    if len(datasets) == len(paths):
        return compare_datasets(*paths, args.schedule)
    # Either result may have had a baseline of its own, which does not count here.
    scores = [settings_in(read_evaluation(path), Score) for path in paths if path not in datasets]
    if datasets:
        raise OneiroError(
            f"Only one of the two is a result of `eval`, and {datasets[0]} is not. Give two "
            "results, or two labelled datasets."
        )
    if args.schedule:
        raise OneiroError("--schedule pairs datasets. Leave it out: results name their own scenes.")
    return with_verdict(scores[1], scores[0])
