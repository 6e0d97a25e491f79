"""Whether a run may go on under the settings that it is resumed with."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from oneiro.core.errors import OneiroError
from oneiro.core.protocol import version_differences
from oneiro.core.recipes import merged
from oneiro.core.records import differences
from oneiro.evaluation.rounds import ImproveFolder, ImproveRecord
from oneiro.evaluation.safety import budgets_of_training

NO_BUDGETS: dict[str, Any] = {"safety_budget": None, "channel_budgets": []}
# What a run went by that records none of these, whatever its shipped recipe has gained since.
BEFORE_THEY_EXISTED: dict[str, Any] = {
    "scouting_rounds": [], "clone_all": False, "match_policy": False, "safety_budget": None,
    "coach": None,
}  # fmt: skip
# What a run went by that left these out, before they were asked for. Stating them changes nothing.
ONCE_ASSUMED = {
    "prompt": "plain", "horizon": 10, "relative": [False], "chunk": 8, "flip_gripper": True,
}  # fmt: skip
OPTIONAL_STAGES = "distill", "demonstrations", "baseline", "final", "coach"
# These may move, or change nothing that is learned.
FREE_ON_RESUME = {
    "": ("policy", "datasets"),
    "vla": ("tokenizer", "statistics"),
    "fit": ("init", "cache", "recompute", "videos"),
    "simulator": ("python", "cuda_device", "simulator_timeout"),
    "train": ("memory",),
    "robot": ("flags", "reset_seconds"),
}


def begun_with(run: ImproveFolder) -> dict[str, Any]:
    """All but its policy, since a shipped one moves with the installation."""
    settings = BEFORE_THEY_EXISTED | run.read().settings
    return {key: value for key, value in settings.items() if key != "policy"}


def as_now_stated(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """An old run's `vla`, with those of its assumptions that `new` spells out."""
    stated = {key: value for key, value in ONCE_ASSUMED.items() if new[key] == value}
    return old | {key: value for key, value in stated.items() if old[key] is None}


def changed_stages(
    run: ImproveFolder, earlier: ImproveRecord, now: ImproveRecord, free: Sequence[str]
) -> list[str]:
    """Those of the `free` stages whose settings differ. Any other difference is refused."""
    # A run from before a setting existed goes on with its present value.
    # But one from before safety budgets had none, and a stage that it lacked stays out.
    unbudgeted = merged(
        now.settings, NO_BUDGETS | {"train": NO_BUDGETS, **dict.fromkeys(OPTIONAL_STAGES)}
    )
    sides: list[dict[str, Any]] = [
        _decisive(settings) | inputs | {"budgets": budgets_of_training(settings["train"])}
        for settings, inputs in (
            (
                merged(unbudgeted, earlier.settings),
                {"versions": now.inputs["versions"]} | earlier.inputs,
            ),
            (now.settings, now.inputs),
        )
    ]
    before, after = sides
    if "relative" not in earlier.settings.get("vla", {}):
        before["vla"] = as_now_stated(before["vla"] | {"relative": None}, after["vla"])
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
    changed = version_differences(before.pop("versions"), after.pop("versions"))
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
