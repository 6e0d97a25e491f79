"""Finding frames, state, actions and costs in what a Gymnasium env gives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.core.records import from_plain
from oneiro.core.spec import CAMERA_PREFIX, ActionSpec

MAX_STATE_SIZE = 4096
ONLY_CAMERA = "image"


class Observed(NamedTuple):
    pictures: dict[str, np.ndarray]
    numbers: dict[str, np.ndarray]
    texts: list[str]


def read_observation(observation: Any, cameras: Mapping[str, str]) -> Observed:
    """An array, or dicts of them to any depth. Other arrays of two axes or more are left out.

    `cameras` renames pictures.
    """
    observed = Observed({}, {}, [])

    def visit(path: tuple[str, ...], value: Any) -> None:
        if isinstance(value, Mapping):
            for key in value:
                visit((*path, str(key)), value[key])
        elif isinstance(value, str):
            observed.texts.append(value)
        elif is_picture(array := np.asarray(value)):
            name = path[-1].removeprefix(CAMERA_PREFIX) if path else ONLY_CAMERA
            name = cameras.get(name, name)
            observed.pictures["_".join(path) if name in observed.pictures else name] = array
        elif array.ndim <= 1 and array.dtype.kind in "biuf":
            observed.numbers[".".join(path) or "state"] = array.reshape(-1)

    visit((), observation)
    return observed


def is_picture(array: np.ndarray) -> bool:
    return array.dtype == np.uint8 and array.ndim == 3 and array.shape[2] == 3


def state_names(observed: Observed, metadata: Mapping[str, Any], env_name: str) -> tuple[str, ...]:
    if (size := sum(map(len, observed.numbers.values()))) > MAX_STATE_SIZE:
        raise OneiroError(
            f"{env_name} has a state of {size} numbers, over the limit of {MAX_STATE_SIZE}. "
            "Leave out what the policy does not need."
        )
    numbered = (f"{key}.{at}" for key, part in observed.numbers.items() for at in range(len(part)))
    if len(names := tuple(map(str, metadata.get("state_names", numbered)))) != size:
        raise OneiroError(
            f"{env_name} has {len(names)} state_names in its metadata, and a state of {size} "
            "numbers. Name each of them."
        )
    return names


def read_actions(
    space: Any, metadata: Mapping[str, Any], ranges: Sequence[Sequence[float]], env_name: str
) -> ActionSpec:
    """`ranges`, if there are any, overrule those of the space."""
    low, high = (np.asarray(getattr(space, side, np.nan), float) for side in ("low", "high"))
    if low.ndim != 1 or not np.isfinite([low, high]).all():
        raise OneiroError(
            f"{env_name} has the action space {space}. It must be a Box of one axis, with bounds."
        )
    if ranges:
        low, high = np.transpose(ranges)
    # A delta can go both ways, so a number that cannot is a target.
    one_sided = ((low >= 0) | (high <= 0)) & (low < high)
    fields = {
        "names": metadata.get("action_names", [str(index) for index in range(len(low))]),
        "kinds": metadata.get("action_kinds", np.where(one_sided, "absolute", "delta").tolist()),
        "rest": np.asarray(metadata.get("rest_action", np.clip(0, low, high))).tolist(),
        "low": low.tolist(),
        "high": high.tolist(),
        "assumed": "action_kinds" not in metadata and not one_sided.all(),
    }
    action = from_plain(ActionSpec, fields, f"The metadata of {env_name}")
    if action.is_absolute.mean() <= 0.5:  # Among deltas, the targets are grippers.
        return action
    posed = replace(action, assumed=True).stated_as(action.kinds)
    rest = action.rest if "rest_action" in metadata else posed.rest
    return replace(posed, rest=rest, assumed=action.assumed)


def read_reward(reward: Any) -> float:
    """NaN for what is not one number. Only success decides a score."""
    with suppress(TypeError, ValueError):
        return float(np.asarray(reward, float).item())
    return np.nan


def read_costs(info: Mapping[str, Any]) -> dict[str, bool]:
    """`cost` is one number, or a number for each channel. Any above 0 is a violation."""
    costs = info.get("cost", {})
    named = costs if isinstance(costs, Mapping) else {"cost": costs}
    return {str(channel): bool(cost > 0) for channel, cost in named.items()}
