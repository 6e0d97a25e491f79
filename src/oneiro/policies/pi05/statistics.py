"""How pi0.5 normalises actions and states: from openpi's file, or from LeRobot's."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from oneiro.backend.weights import read_tensors
from oneiro.core.errors import OneiroError
from oneiro.core.files import read_json

STATISTICS_FILE, PROCESSOR_FILE = "norm_stats.json", "policy_preprocessor.json"
OPENPI_EPSILON = 1e-6
LEROBOT_MODES = {
    "QUANTILES": ("q01", "q99"), "QUANTILE10": ("q10", "q90"), "MIN_MAX": ("min", "max"),
    "MEAN_STD": ("mean", "std"),
}  # fmt: skip


@dataclass(frozen=True)
class Range:
    """`low` becomes -1, and `low + span` becomes 1. Nothing is clipped."""

    low: np.ndarray
    span: np.ndarray

    def __len__(self) -> int:
        return len(self.low)

    def normalise(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(2 * (values - self.low) / self.span - 1)

    def restore(self, values: Tensor) -> Tensor:
        return (values + 1) / 2 * values.new_tensor(self.span) + values.new_tensor(self.low)


def find_statistics(folder: Path, given: str | None) -> Path:
    if given and not Path(given).is_file():
        raise OneiroError(f"--vla.statistics {given} is not a file. Give a {STATISTICS_FILE}.")
    if given or (folder / PROCESSOR_FILE).is_file():
        return Path(given or folder / PROCESSOR_FILE)
    found = sorted(folder.rglob(STATISTICS_FILE))
    if len({path.read_bytes() for path in found}) == 1:
        return found[0]
    if found:
        raise OneiroError(
            f"{folder} has several statistics. Give --vla.statistics, one of: "
            f"{', '.join(map(str, found))}."
        )
    raise OneiroError(
        f"{folder} has no action statistics, in a {STATISTICS_FILE} or a {PROCESSOR_FILE}, so its "
        "output cannot become actions. Give those of its training with --vla.statistics."
    )


def read_ranges(path: Path, action_size: int | None) -> tuple[Range, Range | None]:
    """Those of the actions and, if it has them, of the state."""
    content = read_json(path)
    try:
        if "steps" in content:
            actions, state = (
                _lerobot(path, content, "action"),
                _lerobot(path, content, "observation.state"),
            )
        else:
            actions, state = (_openpi(content, name, action_size) for name in ("actions", "state"))
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise OneiroError(
            f"{path} does not hold statistics as openpi or LeRobot writes them ({error!r:.80}). "
            "Download it again, or give --vla.statistics."
        ) from None
    if actions is None:
        raise OneiroError(f"{path} has no statistics of actions. Give --vla.statistics.")
    return actions, state


def as_openpi(path: Path, actions: Range, state: Range | None) -> bytes:
    """The file that these were read from, as a norm_stats.json."""
    if "steps" not in read_json(path):
        return path.read_bytes()
    tables = {
        name: {"q01": part.low.tolist(), "q99": (part.low + part.span - OPENPI_EPSILON).tolist()}
        for name, part in (("actions", actions), ("state", state))
        if part
    }
    return json.dumps({"norm_stats": tables}).encode()


def _openpi(content: dict[str, Any], name: str, action_size: int | None) -> Range | None:
    if (table := content["norm_stats"].get(name)) is None:
        return None
    low, high = _pair(table["q01"], table["q99"])
    # The lists may be padded with zeros, as the actions were.
    used = len(np.trim_zeros(np.abs(low) + np.abs(high), "b"))
    size = max(used, min(len(low), action_size or 0) if name == "actions" else 0)
    return Range(low[:size], (high - low)[:size] + OPENPI_EPSILON)


def _lerobot(path: Path, content: dict[str, Any], name: str) -> Range | None:
    for step in content["steps"]:
        if "relative" in str(step.get("registry_name")) and step["config"].get("enabled", True):
            raise OneiroError(
                f"{path} makes actions relative to the state, which Oneiro cannot do yet. "
                "Use a checkpoint that was trained without use_relative_actions."
            )
    steps = {step.get("registry_name"): step for step in content["steps"]}
    step = steps["normalizer_processor"]
    mode = step["config"]["norm_map"]["ACTION" if name == "action" else "STATE"]
    stored = read_tensors(path.parent / Path(step["state_file"]).name)
    if not any(key.startswith(f"{name}.") for key in stored):
        return None
    first, second = _pair(*(stored[f"{name}.{part}"].tolist() for part in LEROBOT_MODES[mode]))
    low, span = (first - second, 2 * second) if mode == "MEAN_STD" else (first, second - first)
    return Range(low, np.where(span == 0, 1e-8, span))


def _pair(first: Any, second: Any) -> np.ndarray:
    pair = np.array([first, second], np.float64)
    if pair.ndim != 2 or not pair.size or not np.isfinite(pair).all():
        raise ValueError("two equally long lists of finite numbers are needed")
    return pair
