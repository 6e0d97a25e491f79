"""`export`: a run's policy as one self-contained folder, in the layout that it came in."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from oneiro.core.errors import OneiroError
from oneiro.core.hub import local_folder
from oneiro.core.monitor import Monitor
from oneiro.evaluation.rounds import ImproveFolder
from oneiro.policies.config import Precision
from oneiro.policies.export import export_policy
from oneiro.runs.folder import RunFolder


def export(
    source: Path, out: Path, precision: Precision, overwrite: bool, monitor: Monitor
) -> dict[str, Any]:
    run = RunFolder(source)
    if run.exists() and not run.policy.exists():
        raise OneiroError(
            f"{source} has not finished. Continue it with `oneiro train --resume`, or export one "
            f"of {run.checkpoints}."
        )
    rounds = ImproveFolder(source)
    if rounds.exists() and not rounds.policy.exists():
        raise OneiroError(
            f"{source} has shown no policy to be better, so keep the one that you began with. "
            f"{rounds.report} says why."
        )
    source = local_folder(
        run.policy if run.exists() else rounds.policy if rounds.exists() else source
    )
    return export_policy(source, out, precision, overwrite, monitor)
