"""Whether a run may be written to a folder: as a new one, or as the one that is there."""

from __future__ import annotations

from oneiro.core.errors import OneiroError
from oneiro.core.ownership import require_own
from oneiro.core.recipes import merged
from oneiro.core.records import differences
from oneiro.rl.plan import Plan
from oneiro.rl.settings import PATH_SETTINGS
from oneiro.training.run_folder import RunFolder, RunRecord

# These decide when a run stops and what it keeps, but never what it learns.
FREE_ON_RESUME = (
    "iterations",
    "hours",
    "patience",
    "checkpoint_every",
    "keep_checkpoints",
    "eval",
    "memory",
    "protocol",
    "ignore_audit",
)
# The policy's fingerprints cover what these decide.
FINGERPRINTED = "tokenizer", "statistics", "relative"


def check_run_folder(
    run: RunFolder, plan: Plan, record: RunRecord, resume: bool, overwrite: bool
) -> None:
    if not run.exists():
        if run.contents() or run.path.is_file():
            taken = next(iter(run.contents()), run.path)
            raise OneiroError(f"{taken} exists and is not part of a run. Choose another --out.")
        return
    for path in (plan.policy.folder, plan.world, plan.starts.folder):
        if any(path.resolve().is_relative_to(own.resolve()) for own in run.contents()):
            raise OneiroError(f"The input {path} would be overwritten. Choose another --out.")
    if resume:
        _require_same_run(run, plan, record)
    elif not overwrite:
        raise OneiroError(
            f"{run.path} holds a run. Pass --resume to continue it, --overwrite to replace it, "
            "or another --out."
        )
    else:
        require_own(run.contents())


def _require_same_run(run: RunFolder, plan: Plan, record: RunRecord) -> None:
    def decisive(of: RunRecord) -> dict[str, object]:
        free = (*FREE_ON_RESUME, *PATH_SETTINGS)  # Inputs may move: their contents are compared.
        settings = merged(of.settings, {"vla": dict.fromkeys(FINGERPRINTED)})
        return {key: value for key, value in settings.items() if key not in free} | of.fingerprints

    if changed := differences(decisive(run.read()), decisive(record)):
        raise OneiroError(
            f"{run.path} began with other settings or inputs ({'; '.join(changed)}). "
            "Leave those as they were, or start a new run with another --out."
        )
