"""Upgrading the documents that earlier releases stored, by their format version.

`read_document` passes every document through `upgrade`, so other code meets only the present
formats. The file itself is left as it is. To change a format, add a step to `MIGRATIONS`.
A step must not fail on a damaged document: the typed reader that follows names the fault.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from oneiro.core.errors import OneiroError
from oneiro.core.records import NOT_RECORDED

Table = dict[str, Any]

# Settings that no longer exist. A migration keeps one only where the run used it.
REMOVED_SETTINGS = "coach", "match_policy", "revisit_share", "log_ratio_limit"
# What version 1 assumed of a large policy, and what a user is now asked to state.
ASSUMED_VLA_OPTIONS = {"prompt": "plain", "horizon": 10, "relative": [False], "flip_gripper": True}
EARLIER_DISTILL_DEFAULTS = {
    "rollouts": 4000, "pure_noise_share": 0.9, "huber": None, "memory_noise": 0.15,
    "head_noise": 0.15, "dynamics_fit": {"steps": 6000, "batch": 256, "rate": 1e-3},
}  # fmt: skip


def latest_version(kind: str) -> int:
    return 1 + len(MIGRATIONS.get(kind, ()))


def upgrade(document: Table, kind: str, version: int) -> None:
    """Brings `document` from `version` to the latest one, in place."""
    for step in MIGRATIONS.get(kind, ())[version - 1 :]:
        step(document)


def require_resumable(settings: Table, run: object) -> None:
    """Refuses to continue a run or a fit whose stored `settings` use a removed one."""
    if used := sorted(_removed_settings_in(settings)):
        raise OneiroError(
            f"{run} cannot be resumed: it used settings that have been removed "
            f"({', '.join(used)}). What it has finished can still be inspected, reported and "
            "exported. Finish it with the release that began it, or start again with another --out."
        )


def _removed_settings_in(settings: Table) -> set[str]:
    used = {name for name in REMOVED_SETTINGS if settings.get(name)}
    tables = [value for value in settings.values() if isinstance(value, dict)]
    return used.union(*map(_removed_settings_in, tables))


def _run_to_2(run: Table) -> None:
    _train_settings_to_2(_table(run, "settings"))


def _improve_to_2(run: Table) -> None:
    settings = _table(run, "settings")
    settings.setdefault("method", "finetune")
    _drop_unless_used(settings, "match_policy")
    _table(settings, "fit").pop("match_fit", None)
    for name in ("fit", "distill"):
        _name_reward_model(_table(settings, name))
    _train_settings_to_2(_table(settings, "train"))
    for name in ("collect", "demonstrations"):
        if table := _table(settings, name):  # A run on a robot has an empty one.
            table.setdefault("vary_noise", False)
    _table(run, "inputs").setdefault("versions", {})


def _train_settings_to_2(settings: Table) -> None:
    _drop_unless_used(settings, "revisit_share")
    if grpo := _table(settings, "grpo"):
        grpo["kl_per_step"] = bool(grpo.get("kl"))
        _drop_unless_used(_table(grpo, "loss"), "log_ratio_limit")


def _fitting_to_2(job: Table) -> None:
    """The jobs of `fit policy` have not changed; those of `fit world` and `distill` have."""
    settings = _table(job, "settings")
    if "dynamics_fit" in settings:
        _name_reward_model(settings)
        settings.setdefault("success", NOT_RECORDED)
        settings.setdefault("data", NOT_RECORDED)
    if settings.pop("match_fit", None):
        _drop_unless_used(settings, "match_policy")
        settings["split"] = NOT_RECORDED  # It takes the datasets: see `split_of_version_1`.


def _world_to_2(world: Table) -> None:
    _fitting_to_2(_table(world, "fit"))
    _name_reward_model(world, world.pop("judge", "latents"))


def _name_reward_model(parent: Table, kind: Any = "latents") -> None:
    _table(parent, "head").setdefault("kind", kind)


def _dataset_to_2(origin: Table) -> None:
    settings = _table(origin, "settings")
    if "replays" in settings:  # Only `collect` has these.
        settings.setdefault("detours", 0)
        settings.setdefault("detour_noise", NOT_RECORDED)
        settings.setdefault("vary_noise", False)


def _policy_to_2(policy: Table) -> None:
    policy.pop("coaching", None)


def _checkpoint_to_2(state: Table) -> None:
    state.pop("differing", None)
    if "steering" in state:
        state["constraint"] = state.pop("steering")


# For each kind of document, the steps from version 1 to 2, from 2 to 3, and so on.
MIGRATIONS: dict[str, tuple[Callable[[Table], None], ...]] = {
    "run": (_run_to_2,),
    "improve": (_improve_to_2,),
    "fitting": (_fitting_to_2,),
    "world": (_world_to_2,),
    "dataset": (_dataset_to_2,),
    "policy": (_policy_to_2,),
    "checkpoint": (_checkpoint_to_2,),
}


# The rest needs more than the document, and so is called when a run resumes.


def split_of_version_1(
    by_number: Sequence[int], by_task: Sequence[int], has_robot_settings: bool
) -> Table:
    """A fit's split as episode ids, given those that each of version 1's two rules held out."""
    return {"validation": list(by_task if has_robot_settings else by_number), "test": []}


def retuned_settings(train: Table) -> Table:
    """A run's own values of the `train` settings whose defaults or shipped recipes have changed."""
    grpo = _table(train, "grpo")
    names = "kl", "kl_per_step", "deviation_floor"
    return {"grpo": {name: grpo[name] for name in names if name in grpo}}


def earlier_distill_defaults(stored: Table) -> Table:
    """Those that a job's `stored` settings still hold. It resumes with them."""
    return _in_common(stored, EARLIER_DISTILL_DEFAULTS)


def _in_common(first: Table, second: Table) -> Table:
    return {
        name: _in_common(_table(first, name), value) if isinstance(value, dict) else value
        for name, value in second.items()
        if name in first and (isinstance(value, dict) or first[name] == value)
    }


def with_assumptions_stated(stored: Table, given: Table) -> Table:
    """A run's `vla` options, with those assumptions of version 1 that `given` spells out."""
    if "relative" in stored:  # Version 2 added it.
        return stored
    assumed = ASSUMED_VLA_OPTIONS | {"chunk": given["chunk"]}
    return stored | {
        name: value
        for name, value in assumed.items()
        if stored.get(name) is None and given[name] == value
    }


def hashed_vla_options(options: Table) -> Table:
    """An unfinished evaluation is found by a hash, which version 1 took without these options."""
    added = "bounds", "center_crop", "relative"
    return {
        name: value for name, value in options.items() if name not in added or value is not None
    }


def _table(parent: Table, name: str) -> Table:
    """The table of that name, or a throwaway one if there is none."""
    table = parent.get(name)
    return table if isinstance(table, dict) else {}


def _drop_unless_used(settings: Table, name: str) -> None:
    if not settings.get(name):
        settings.pop(name, None)
