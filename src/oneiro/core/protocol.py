"""The conditions under which a policy is measured, and when two sets of them are the same."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from oneiro.core.records import differences, to_plain

RENDERER = "renderer"
# Releases of MuJoCo that give rates within a point there. docs/results.md has the measurement.
ALIKE_ON_TABLETOP = {"3.17.0", "4.2.0"}


@dataclass(frozen=True)
class Protocol:
    """Everything but the policy's weights that decides a result."""

    env: str
    seed: int | None
    """None where nothing says which scenes were played."""
    max_steps: int
    """This and the next are 0, and `rest_action` and `versions` empty, where nothing says."""
    chunk: int
    """Actions run from each call of the policy."""
    exploration: float
    """The noise or temperature of the policy's sampling; 0 is none."""
    rest_action: tuple[float, ...]
    """What the robot is doing at a reset, its gripper included."""
    versions: dict[str, str]
    """Of the simulator, with its layouts and its renderer."""
    whole_chunk: bool = True
    """Whether `chunk` is all that the policy gives, and so is a part of the policy."""


def conflicts(first: Protocol, second: Protocol, same_weights: bool) -> list[str]:
    """The known differences that could change a score. Another seed only draws other scenes."""
    old, new = to_plain(first), to_plain(second)
    keys = [key for key in ("max_steps", "chunk", "rest_action") if old[key] and new[key]]
    if first.whole_chunk and second.whole_chunk and not same_weights and "chunk" in keys:
        keys.remove("chunk")
    keys += ["env", "exploration"]
    phrases = differences({key: old[key] for key in keys}, {key: new[key] for key in keys})
    if first.versions and second.versions:
        phrases += version_differences(first.versions, second.versions)
    return phrases


def version_differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """A file that does not name its renderer, or its MuJoCo, is taken to agree on that."""
    agreed = {RENDERER, "mujoco"} - (old.keys() & new.keys())
    if "scene" in old and {old.get("mujoco"), new.get("mujoco")} == ALIKE_ON_TABLETOP:
        agreed.add("mujoco")
    before, after = ({key: side[key] for key in side.keys() - agreed} for side in (old, new))
    return differences(before, after, "versions.")
