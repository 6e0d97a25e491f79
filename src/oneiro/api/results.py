"""What the commands return. The fields are those that `--json` prints."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import TYPE_CHECKING, Any, Literal

Interval = list[float]
"""The two ends of a 95 % interval."""


class Result(Mapping[str, Any]):
    """Read a field as `result.name` or `result["name"]`, in nested tables too.

    A declared field that this kind of call does not print is None as an attribute.
    """

    def __init__(self, fields: dict[str, Any]) -> None:
        self._fields = fields

    def to_json(self) -> dict[str, Any]:
        """The object that `--json` prints."""
        return deepcopy(self._fields)

    def __getitem__(self, name: str) -> Any:
        return _nested(self._fields[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)

    def __dir__(self) -> list[str]:
        return [*self._fields, "to_json"]

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={value!r}" for name, value in self._fields.items())
        return f"{type(self).__name__}({shown})"

    if not TYPE_CHECKING:  # So that a type checker finds a misspelt field.

        def __getattr__(self, name: str) -> Any:
            if name in vars(self).get("_fields", ()):
                return self[name]
            if any(name in getattr(kind, "__annotations__", ()) for kind in type(self).__mro__):
                return None
            raise AttributeError(f"{type(self).__name__} has no field '{name}'")


class Fields(Result):
    """A table within a result."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


def _nested(value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_nested(item) for item in value]
    return Fields(value) if isinstance(value, dict) else value


class CollectResult(Result):
    dataset: str
    episodes: int
    frames: int
    cameras: list[str]
    frame_size: list[int]
    fps: float
    action_dim: int
    state_dim: int
    instructions: list[str]
    replays: int
    held_out: int
    labelled: int
    unlabelled: int
    successes: int
    success: float | None
    success_from: str | None
    unsafe: float | None


class FitPolicyResult(Result):
    policy: str
    episodes: int
    frames: int
    steps: int
    seconds: float
    # With a teacher:
    teacher: str | None
    base: str | None
    change: float | None


class FitWorldResult(Result):
    world: str
    episodes: int
    # Of a latent world model:
    kind: Literal["latent"] | None
    cameras: list[str] | None
    chunk: int | None
    cost_channels: list[str] | None
    policy: str | None
    # Of a video world model, with a table for each part that was fitted:
    device: str | None
    settings: Fields | None
    adapter_rank: int | None
    new_actions: bool | None
    held_out: Fields | None
    violations: list[Fields] | None
    codec: Fields | None
    dynamics: Fields | None
    head: Fields | None
    cost_head: Fields | None
    state_reader: Fields | None
    action_map: Fields | None


class AuditResult(Result):
    format: str
    format_version: int
    trusted: bool
    failed: bool
    """It showed a fault. With too few episodes, a model may be neither trusted nor failed."""
    reasons: list[str]
    warnings: list[str]
    episodes: int
    successes: int
    failures: int
    follows_actions: float | None
    follows_actions_interval: Interval | None
    violations: Fields
    # Of a latent world model:
    prediction_error: float | None
    reward_auc: float | None
    critic_auc: float | None
    # Of a video world model:
    fingerprint: str | None
    rule: Fields | None
    episodes_trained_on: int | None
    false_success: float | None
    false_success_interval: Interval | None
    missed_success: float | None
    missed_success_interval: Interval | None
    wrong_task_success: float | None
    wrong_task_success_interval: Interval | None
    picture_error: list[Fields] | None
    state_error: list[Fields] | None
    tasks: Fields | None
    videos: list[str] | None


class TrainResult(Result):
    run: str
    policy: str
    iterations: int
    seconds: float
    imagined: Fields | None
    """`episodes`, `success_before` and `success`."""
    measured: Fields | None
    imagined_frames_per_second: float | None
    # A dry run has only these:
    dry_run: bool | None
    device: str | None
    settings: Fields | None
    ranks: int | None
    memory: Fields | None
    h100_hours: float | None


class EvaluationResult(Result):
    """`oneiro.evaluation.results` describes the fields."""

    format: str
    format_version: int
    source: Literal["measured", "imagined"]
    episodes: int
    warnings: list[str]
    policy: str
    fingerprint: str
    protocol: Fields
    success: float
    success_interval: Interval
    unsafe: float
    unsafe_interval: Interval
    safe_success: float
    safe_success_interval: Interval
    violations: Fields
    violation_intervals: Fields
    outcomes: list[int]
    unsafe_outcomes: list[int]
    violated_in: Fields
    clusters: list[int] | None
    scenes: list[str] | None
    envs: Fields | None
    tasks: Fields | None
    task_of: list[int | None] | None
    baseline: Fields | None
    verdict: Literal["better", "worse", "inconclusive"] | None
    comparison: Fields | None
    task_comparisons: Fields | None
    safety_comparison: Fields | None
    safety_budgets: Fields | None
    violation_videos: list[Fields] | None
    repeated_episodes: int | None
    saved_to: str | None
    published: Fields | None
    # In a world model, these take the place of all from `policy` on:
    world: str | None
    ranking: list[Fields] | None


class ImproveResult(Result):
    run: str
    status: Literal["finished", "waiting"]
    waiting: Fields | None
    """What a person must record or label before the run is resumed."""
    promoted: bool
    policy: str
    """The promoted policy, or else the one that was given."""
    budget: int
    real_episodes: int
    safety_budgets: Fields
    rounds: list[Fields]
    final: Fields | None
    report: str
    # A dry run has only these:
    dry_run: bool | None
    device: str | None
    settings: Fields | None
    recorded_episodes: list[int] | None
    promotion_level: float | None
    measured_episodes: int | None
    computing_minutes: float | None
    robot_minutes: float | None


class ExportResult(Result):
    policy: str
    architecture: str
    layout: str
    base: str | None
    changed_tensors: int | None
    rounding: float | None
    widened: bool | None
