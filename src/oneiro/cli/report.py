"""`oneiro report`"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tyro.conf import Positional

from oneiro.cli.options import OnDevice, Printing
from oneiro.core.errors import OneiroError


@dataclass(frozen=True, kw_only=True)
class Args(Printing, OnDevice):
    run: Positional[Path]
    """The run's folder. Its report.html is written afresh."""
    evaluation: Path | None = None
    """A saved result of `eval`; by default the run's latest for its policy."""


def run(args: Args) -> dict[str, Any]:
    from oneiro.evaluation.rounds import ImproveFolder
    from oneiro.report.page import write_report
    from oneiro.report.rounds import write_rounds_report
    from oneiro.training.run_folder import RunFolder

    if (rounds := ImproveFolder(args.run)).exists():
        if args.evaluation:
            raise OneiroError(f"Each round of {args.run} has its own. Leave out --evaluation.")
        return {"report": str(write_rounds_report(rounds))}
    return {"report": str(write_report(RunFolder(args.run), args.evaluation, args.device))}


def summarise(result: dict[str, Any]) -> str:
    return f"Open {result['report']} in a browser."
