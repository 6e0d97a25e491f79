"""What may differ when a run of fine-tuning is resumed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from oneiro.core.migrations import with_assumptions_stated
from oneiro.evaluation.comparison.safety import budgets_of_training
from oneiro.evaluation.rounds import ImproveFolder, ImproveRecord
from oneiro.runs.resume import require_same, without

# These may move, or change nothing that is learned. `success` follows the table [train].
MAY_CHANGE = (
    "datasets", "vla.tokenizer", "vla.statistics", "train.memory",
    "fit.cache", "fit.recompute", "fit.videos", "fit.success", "distill.success",
    "simulator.python", "simulator.cuda_device", "simulator.simulator_timeout",
    "robot.flags", "robot.reset_seconds", "robot.actions", "robot.largest_change",
)  # fmt: skip


def changed_tables(run: ImproveFolder, now: ImproveRecord, free: Sequence[str]) -> list[str]:
    """Those of the `free` tables that differ from the run's. Any other difference is refused."""
    before, after = _comparable(run.read()), _comparable(now)
    before["vla"] = with_assumptions_stated(before["vla"], after["vla"])
    for side in (before, after):  # These belong with a table, and may change when it may.
        if "fit" in free:  # A large policy's chunk follows the world model's.
            side["fit"]["policy_chunk"] = side["vla"].pop("chunk")
        if "clone" in free:
            side["clone"] = side["clone"] | {"rounds": side.pop("clone_rounds")}
    # `same_task` may always be named, for the audits to come.
    require_same(run.path, before, after, may_change=(*free, "audit.same_task"))
    return [name for name in free if before.get(name) != after.get(name)]


def _comparable(record: ImproveRecord) -> dict[str, Any]:
    """The settings that decide what is learned, with fingerprints in place of paths."""
    table = without(record.settings, MAY_CHANGE) | record.inputs
    table["budgets"] = budgets_of_training(record.settings["train"])
    table["fit"]["init"] = table.pop("world")
    if baseline := table.get("baseline"):  # Its demonstrations have every frame taken.
        table["baseline"] = baseline | {"every": baseline["every"] or 1}
    return table
