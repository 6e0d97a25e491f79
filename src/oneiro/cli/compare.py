"""`oneiro compare`"""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tyro.conf import Positional

from oneiro.cli.options import Printing, settings_in
from oneiro.cli.scores import describe_scores
from oneiro.evaluation.results import Score, read_evaluation
from oneiro.evaluation.verdict import compare


@dataclass(frozen=True, kw_only=True)
class Args(Printing):
    baseline: Positional[Path]
    """A result of `eval`: its folder, or its JSON."""
    new: Positional[Path]
    """The result that the verdict is about."""


def run(args: Args) -> dict[str, Any]:
    baseline, new = settings_in(read_evaluation(args.baseline), Score), read_evaluation(args.new)
    comparison = compare(baseline, new)
    return replace(
        new, baseline=baseline, verdict=comparison.verdict, comparison=comparison, saved_to=None
    ).to_json()


def summarise(result: dict[str, Any]) -> str:
    return describe_scores(result)
