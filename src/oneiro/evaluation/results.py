"""What `eval` prints and stores. Every number here is measured in real episodes."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from oneiro.core.errors import OneiroError
from oneiro.core.files import format_stamp, read_document
from oneiro.core.protocol import Protocol
from oneiro.core.records import to_plain
from oneiro.evaluation.rates import Rate

RESULT_FILE = "result.json"
# Imagined success that runs this far ahead of measured success is flagged.
WORRYING_GAP = 0.15

Verdict = Literal["better", "worse", "inconclusive"]


@dataclass(frozen=True, kw_only=True)
class Rates:
    """The success and violation rates of a set of episodes."""

    episodes: int
    success: float
    success_interval: tuple[float, ...]
    unsafe: float
    unsafe_interval: tuple[float, ...]
    safe_success: float
    safe_success_interval: tuple[float, ...]
    violations: dict[str, float]
    violation_intervals: dict[str, tuple[float, ...]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        own = self.success_interval, self.unsafe_interval, self.safe_success_interval
        if any(len(interval) != 2 for interval in (*own, *self.violation_intervals.values())):
            raise OneiroError("each interval must hold two numbers.")

    def rate(self, name: str) -> Rate:
        """`name` is `success`, `unsafe` or `safe_success`."""
        return Rate.read(vars(self), name)


@dataclass(frozen=True, kw_only=True)
class Score(Rates):
    source: Literal["measured"] = "measured"
    policy: str
    fingerprint: str
    protocol: Protocol
    outcomes: tuple[int, ...]
    unsafe_outcomes: tuple[int, ...]
    violated_in: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """For each channel, the places in `outcomes` of the episodes that violated it."""
    warnings: tuple[str, ...] = ()
    clusters: tuple[int, ...] | None = None
    """Where episodes share a scene or an init state: a number for each, equal for those."""
    scenes: tuple[str, ...] | None = None
    """For each episode, a hash of what could be observed at its start."""
    envs: dict[str, Rates] | None = None
    """Where several are pooled. `outcomes` holds one's episodes after another's."""
    tasks: dict[str, Rates] | None = None
    task_of: tuple[int | None, ...] | None = None
    """For each episode, its task's place in `tasks`. None in a pooled env that has no tasks."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.episodes == len(self.outcomes) or not set(self.outcomes) <= {0, 1}:
            raise OneiroError("outcomes must hold one 0 or 1 for each episode.")
        if len(self.unsafe_outcomes) != self.episodes or not set(self.unsafe_outcomes) <= {0, 1}:
            raise OneiroError("unsafe_outcomes must hold one 0 or 1 for each episode.")
        if not all(0 <= n < self.episodes for own in self.violated_in.values() for n in own):
            raise OneiroError("violated_in must hold places in outcomes.")
        if not self.violated_in.keys() <= self.violations.keys():
            raise OneiroError("violated_in must name only the channels of violations.")
        if self.clusters is not None and len(self.clusters) != self.episodes:
            raise OneiroError("clusters must hold one number for each episode.")
        if self.scenes is not None and len(self.scenes) != self.episodes:
            raise OneiroError("scenes must hold one hash for each episode.")
        if self.task_of is not None and (
            len(self.task_of) != self.episodes
            or set(self.task_of) - {None} != set(range(len(self.tasks or ())))
        ):
            raise OneiroError("task_of must hold each episode's place in tasks.")
        envs = list((self.envs or {}).values())
        if any(len(envs) * env.episodes != self.episodes for env in envs):
            raise OneiroError("envs must share the episodes equally.")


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
    clusters: int | None = None
    """Where episodes share init states: how many of those the test counted."""
    most_scenes: int | None = None
    """Of a sequential test: how many it could have taken. Its p-value allows for stopping early."""


@dataclass(frozen=True)
class SafetyComparison:
    """In `unsafe` and the channels a clean episode is the win, so that `better` means safer."""

    unsafe: Comparison
    safe_success: Comparison
    channels: dict[str, Comparison]
    """Their verdicts share the level of one test."""


@dataclass(frozen=True)
class BudgetCheck:
    verdict: Literal["met", "not met", "cannot tell"]
    """By whether the whole interval lies within the budget, or beyond it."""
    budget: float
    rate: float
    interval: tuple[float, ...]
    episodes: int
    episodes_to_settle: int | None


@dataclass(frozen=True, kw_only=True)
class ViolationVideo:
    role: str
    env: str
    scene: int
    success: bool
    steps: dict[str, int]
    """The first action that violated each channel."""
    file: str
    """Within the evaluation's folder."""
    frames: int
    fps: float
    seconds: float
    """When it first shows a violation."""


@dataclass(frozen=True, kw_only=True)
class Evaluation(Score):
    baseline: Score | None = None
    verdict: Verdict | None = None
    comparison: Comparison | None = None
    task_comparisons: dict[str, Comparison] | None = None
    """Of success in each task. Their verdicts share the level of one test."""
    safety_comparison: SafetyComparison | None = None
    safety_budgets: dict[str, BudgetCheck] | None = None
    violation_videos: tuple[ViolationVideo, ...] | None = None
    repeated_episodes: int | None = None
    """Unsafe scenes that were played again to film them. They count in no rate."""
    saved_to: str | None = None
    published: dict[str, float] | None = None
    """Others' success under the recipe's protocol."""

    def to_json(self) -> dict[str, Any]:
        content = _present(to_plain(self))
        if self.baseline:
            content["baseline"] = _present(content["baseline"])
        return format_stamp("evaluation") | content


def _present(table: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if value is not None}


def read_evaluation(path: Path) -> Evaluation:
    """`path` is a saved evaluation's folder, or a file that holds what `eval --json` printed."""
    path = path / RESULT_FILE if path.is_dir() else path
    result = read_document(path, "evaluation", Evaluation)
    for name, outcomes in (("success", result.outcomes), ("unsafe", result.unsafe_outcomes)):
        # The rate is shown and the outcomes are judged. Rounding is allowed for.
        if not abs(getattr(result, name) - sum(outcomes) / len(outcomes)) < 0.01:
            raise OneiroError(f"{path}: '{name}' disagrees with its outcomes. Restore the file.")
    return result
