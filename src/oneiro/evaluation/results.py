"""What `eval` prints and stores. Every number here is measured in real episodes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.core.files import format_stamp, read_document
from oneiro.core.records import to_plain
from oneiro.evaluation.statistics import wilson_interval

RESULT_FILE = "result.json"
# Imagined success that runs this far ahead of measured success is flagged.
WORRYING_GAP = 0.15

Verdict = Literal["better", "worse", "inconclusive"]


@dataclass(frozen=True)
class Protocol:
    """Everything but the policy's weights that decides a result."""

    env: str
    seed: int
    max_steps: int
    chunk: int
    """Actions run from each call of the policy."""
    exploration: float
    """The noise or temperature of the policy's sampling; 0 is none."""
    rest_action: tuple[float, ...]
    """What the robot is doing at a reset, its gripper included."""
    versions: dict[str, str]


@dataclass(frozen=True, kw_only=True)
class Score:
    source: Literal["measured"] = "measured"
    policy: str
    fingerprint: str
    episodes: int
    success: float
    success_interval: tuple[float, ...]
    unsafe: float
    unsafe_interval: tuple[float, ...]
    safe_success: float
    safe_success_interval: tuple[float, ...]
    violations: dict[str, float]
    protocol: Protocol
    outcomes: tuple[int, ...]
    unsafe_outcomes: tuple[int, ...]
    warnings: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not 0 < self.episodes == len(self.outcomes) or not set(self.outcomes) <= {0, 1}:
            raise OneiroError("outcomes must hold one 0 or 1 for each episode.")


@dataclass(frozen=True)
class Comparison:
    verdict: Verdict
    gain: float
    p_value: float
    paired: bool
    wins: int | None
    """Scenes in which only the new policy succeeded."""
    losses: int | None
    episodes_to_settle: int | None
    """When inconclusive: the episodes of each policy that a gain of this size would need."""
    protocol_differences: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Evaluation(Score):
    baseline: Score | None = None
    verdict: Verdict | None = None
    comparison: Comparison | None = None
    saved_to: str | None = None
    published: dict[str, float] | None = None
    """Others' success under the recipe's protocol."""

    def to_json(self) -> dict[str, Any]:
        present = {key: value for key, value in to_plain(self).items() if value is not None}
        return format_stamp("evaluation") | present


def tally(success: np.ndarray, violated: np.ndarray, channels: Sequence[str]) -> dict[str, Any]:
    """The numeric fields of a `Score`, from [N] successes and [N, C] violation flags."""
    unsafe, episodes = violated.any(axis=1), len(success)
    fields: dict[str, Any] = {
        "episodes": episodes,
        "violations": dict(zip(channels, violated.mean(axis=0).tolist(), strict=True)),
        "outcomes": tuple(success.astype(int).tolist()),
        "unsafe_outcomes": tuple(unsafe.astype(int).tolist()),
    }
    for name, flags in (
        ("success", success),
        ("unsafe", unsafe),
        ("safe_success", success & ~unsafe),
    ):
        fields[name] = float(flags.mean())
        fields[f"{name}_interval"] = wilson_interval(int(flags.sum()), episodes)
    return fields


def read_evaluation(path: Path) -> Evaluation:
    """`path` is a saved evaluation's folder, or a file that holds what `eval --json` printed."""
    return read_document(path / RESULT_FILE if path.is_dir() else path, "evaluation", Evaluation)
