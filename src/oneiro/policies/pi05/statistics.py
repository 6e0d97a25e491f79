"""How pi0.5 normalises actions and states: from openpi's file, or from LeRobot's."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from oneiro.core.errors import OneiroError
from oneiro.core.files import read_json
from oneiro.data.layout import ACTION, STATE
from oneiro.policies.folders import NORM_STATS_FILE
from oneiro.policies.lerobot.names import PROCESSOR_FILE
from oneiro.policies.lerobot.processors import Normalising, read_processors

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

    @property
    def ends(self) -> np.ndarray | None:
        """[2, size], or None where nothing is normalised and the range says nothing."""
        is_identity = (self.low == -1).all() and (self.span == 2).all()
        return None if is_identity else np.stack([self.low, self.low + self.span])

    def normalise(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(2 * (values - self.low) / self.span - 1)

    def restore(self, values: Tensor) -> Tensor:
        return (values + 1) / 2 * values.new_tensor(self.span) + values.new_tensor(self.low)


@dataclass(frozen=True)
class StandardScore(Range):
    """Standardises a state. A number that never varied reads 0, not -1."""

    mean: np.ndarray
    std: np.ndarray

    def normalise(self, values: np.ndarray) -> np.ndarray:
        return np.asarray((values - self.mean) / self.std)


def find_statistics(folder: Path, given: str | None) -> Path:
    if given and not Path(given).is_file():
        raise OneiroError(
            f"{given}, which is to hold the statistics of {folder}, is not a file. "
            f"Give a {NORM_STATS_FILE} with --vla.statistics."
        )
    if given or (folder / PROCESSOR_FILE).is_file():
        return Path(given or folder / PROCESSOR_FILE)
    paths = sorted(folder.rglob(NORM_STATS_FILE))
    if len({path.read_bytes() for path in paths}) == 1:
        return paths[0]
    if paths:
        raise OneiroError(
            f"{folder} has several statistics. Give --vla.statistics, one of: "
            f"{', '.join(map(str, paths))}."
        )
    raise OneiroError(
        f"{folder} has no action statistics, in a {NORM_STATS_FILE} or a {PROCESSOR_FILE}, so its "
        "output cannot become actions. Give those of its training with --vla.statistics."
    )


def read_ranges(path: Path, action_size: int | None) -> tuple[Range, Range | None]:
    """The ranges of the actions and, if it has them, of the state."""
    content = read_json(path)
    try:
        if "steps" in content:
            steps = read_processors(path)
            actions = _lerobot(steps.restoring, ACTION, "ACTION")
            state = _lerobot(steps.normalising, STATE, "STATE")
        else:
            actions, state = (_openpi(content, name, action_size) for name in ("actions", "state"))
    except (LookupError, TypeError, ValueError, OverflowError, AttributeError) as error:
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


def _lerobot(step: Normalising, feature: str, kind: str) -> Range | None:
    mode, table = step.mode(feature, kind), step.statistics.get(feature)
    if mode == "IDENTITY":
        # The statistics are the robot's. The feature may still be a base model's, and padded.
        shape = (step.features or {}).get(feature, {}).get("shape")
        sizes = [len(values) for part, values in (table or {}).items() if part != "count"] or shape
        return Range(np.full(sizes[0], -1.0), np.full(sizes[0], 2.0)) if sizes else None
    if table is None:
        return None
    first, second = _pair(*(table[part] for part in LEROBOT_MODES[mode]))
    low, span = (first - second, 2 * second) if mode == "MEAN_STD" else (first, second - first)
    span = np.where(span == 0, step.eps, span)
    if (mode, kind) == ("MEAN_STD", "STATE"):
        return StandardScore(low, span, first, second + step.eps)
    return Range(low, span)


def _pair(first: Any, second: Any) -> np.ndarray:
    pair = np.array([first, second], np.float64)
    if pair.ndim != 2 or not pair.size or not np.isfinite(pair).all():
        raise ValueError("two equally long lists of finite numbers are needed")
    return pair
