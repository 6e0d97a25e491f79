"""Whether a run may be written to a folder: as a new one, or as the one that is there."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from oneiro.core.errors import OneiroError
from oneiro.core.ownership import require_own
from oneiro.core.recipes import merged
from oneiro.core.records import differences, to_plain
from oneiro.rl.migration import going_on, kl_scale, migrated, stored_scale
from oneiro.rl.plan import Plan
from oneiro.rl.settings import PATH_SETTINGS, TrainSettings
from oneiro.training.run_folder import RUN_FILE, RunFolder, RunRecord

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


def resumed(plan: Plan, run: RunFolder) -> Plan:
    """With the stored settings in the present units."""
    if not run.exists():
        return plan
    return replace(plan, settings=going_on(plan.settings, _stored(run, plan), _scale(plan)))


def _scale(plan: Plan) -> int:
    return kl_scale(plan.settings, plan.policy.config.architecture, plan.steps)


def _stored(run: RunFolder, plan: Plan) -> dict[str, Any]:
    return migrated(run.read().settings, stored_scale(run.path / RUN_FILE, _scale(plan)))


def _require_same_run(run: RunFolder, plan: Plan, record: RunRecord) -> None:
    def decisive(of: RunRecord) -> dict[str, object]:
        free = (*FREE_ON_RESUME, *PATH_SETTINGS)  # Inputs may move: their contents are compared.
        # A run from before a setting existed went by its default.
        settings = merged(to_plain(TrainSettings()), of.settings)
        settings["vla"] = settings["vla"] | dict.fromkeys(FINGERPRINTED)
        return {key: value for key, value in settings.items() if key not in free} | of.fingerprints

    earlier = replace(run.read(), settings=_stored(run, plan))
    if changed := differences(decisive(earlier), decisive(record)):
        raise OneiroError(
            f"{run.path} began with other settings or inputs ({'; '.join(changed)}). "
            "Leave those as they were, or start a new run with another --out."
        )
