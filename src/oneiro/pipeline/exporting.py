"""`export`: a run's policy as one self-contained folder, in the layout that it came in."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from oneiro.core.errors import OneiroError
from oneiro.core.hub import local_folder
from oneiro.core.monitor import Monitor
from oneiro.evaluation.provenance import ANOTHER_POLICY, Measurement, fingerprints_of, provenance_of
from oneiro.evaluation.results import read_evaluation
from oneiro.evaluation.rounds import ImproveFolder
from oneiro.policies.config import Precision
from oneiro.policies.export import export_policy
from oneiro.policies.papers import carry_papers
from oneiro.report.card import write_card
from oneiro.runs.folder import RunFolder

UNIDENTIFIED = "The recordings do not say which weights played. Whoever exported these named them."
ROUNDED = (
    "It was exported with `--precision same`, which may round what training changed by {:.0%}. A "
    "result from before the export need not hold for it."
)


def export(
    source: Path,
    out: Path,
    precision: Precision,
    overwrite: bool,
    monitor: Monitor,
    evaluation: Path | None = None,
) -> dict[str, Any]:
    source = local_folder(_policy_in(source))
    provenance = provenance_of(source)
    given = read_evaluation(evaluation) if evaluation else None

    def add_card(folder: Path, facts: dict[str, Any]) -> None:
        if given and given not in [one.result for one in provenance.measurements]:
            # It may be of an earlier export, whose merged weights have a fingerprint of their own.
            if given.fingerprint not in {"", *fingerprints_of(source), *fingerprints_of(folder)}:
                raise OneiroError(
                    f"{evaluation} measured other weights than those of {source}. Give one of "
                    "this policy, or leave out --evaluation."
                )
            remark = "" if given.fingerprint else UNIDENTIFIED
            provenance.measurements.append(Measurement(given, ANOTHER_POLICY, remark))
        if precision == "same" and facts.get("rounding"):
            provenance.caveat = ROUNDED.format(facts["rounding"])
        if provenance.origin:
            carry_papers(provenance.origin, folder)
        write_card(folder, out, facts, provenance, monitor)

    return export_policy(source, out, precision, overwrite, monitor, write_card=add_card)


def _policy_in(source: Path) -> Path:
    """The result of a run of `train` or `improve`. Anything else is taken for a policy."""
    if (run := RunFolder(source)).exists():
        if not run.policy.exists():
            raise OneiroError(
                f"{source} has not finished. Continue it with `oneiro train --resume`, or export "
                f"one of {run.checkpoints}."
            )
        return run.policy
    if (rounds := ImproveFolder(source)).exists():
        if not rounds.policy.exists():
            raise OneiroError(
                f"{source} has shown no policy to be better, so keep the one that you began with. "
                f"{rounds.report} says why."
            )
        return rounds.policy
    return source
