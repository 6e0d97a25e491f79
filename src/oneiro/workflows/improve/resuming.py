"""Whether a run may go on under the settings that it is resumed with."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from oneiro.core.errors import OneiroError
from oneiro.core.migrations import with_assumptions_stated
from oneiro.core.protocol import version_differences
from oneiro.core.records import differences
from oneiro.evaluation.comparison.safety import budgets_of_training
from oneiro.evaluation.rounds import ImproveFolder, ImproveRecord

NO_BUDGETS: dict[str, Any] = {"safety_budget": None, "channel_budgets": []}
# These may move, or change nothing that is learned.
FREE_ON_RESUME = {
    "": ("policy", "datasets"),
    "vla": ("tokenizer", "statistics"),
    "fit": ("init", "cache", "recompute", "videos"),
    "simulator": ("python", "cuda_device", "simulator_timeout"),
    "train": ("memory",),
    "robot": ("flags", "reset_seconds"),
}


def changed_stages(run: ImproveFolder, now: ImproveRecord, free: Sequence[str]) -> list[str]:
    """Those of the `free` stages whose settings differ. Any other difference is refused."""
    sides: list[dict[str, Any]] = [
        _decisive(record.settings)
        | record.inputs
        | {"budgets": budgets_of_training(record.settings["train"])}
        for record in (run.read(), now)
    ]
    before, after = sides
    before["vla"] = with_assumptions_stated(before["vla"], after["vla"])
    for side in sides:
        side["fit"]["init"] = side.pop("world")
        # It is training's own, and may change with that.
        for table in filter(None, (side["fit"], side.get("distill"))):
            table.pop("success", None)
        if baseline := side.get("baseline"):  # Its demonstrations have every frame taken.
            baseline["every"] = baseline["every"] or 1
        if "fit" in free:  # A large policy's chunk follows the world's.
            side["fit"]["policy_chunk"] = side["vla"].pop("chunk")
        if "clone" in free:
            side["clone"]["rounds"] = side.pop("clone_rounds")
    stages = [name for name in free if before.pop(name, None) != after.pop(name, None)]
    for side in sides:  # It may always be named, for the audits to come.
        side.get("audit", {}).pop("same_task", None)
    versions = after.pop("versions")
    changed = version_differences(before.pop("versions", None) or versions, versions)
    if changed := changed + differences(before, after):
        raise OneiroError(
            f"{run.path} began with other settings or inputs ({'; '.join(changed[:4])}). "
            "Leave those as they were, or start a new run with another --out."
        )
    return stages


def _decisive(settings: dict[str, Any]) -> dict[str, Any]:
    def without(table: dict[str, Any], name: str) -> dict[str, Any]:
        return {key: table[key] for key in table if key not in FREE_ON_RESUME.get(name, ())}

    kept = without(settings, "").items()
    return {key: without(value, key) if isinstance(value, dict) else value for key, value in kept}
