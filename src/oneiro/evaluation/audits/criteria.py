"""The result of a video world model's audit, and the criteria for passing it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from oneiro.evaluation.audits.costs import CostMetrics, StateError
from oneiro.evaluation.rates import Rate, exceeds
from oneiro.world_model.video.config import SuccessRule

FEWEST_FAILURES, FEWEST_SUCCESSES = 30, 20
MOST_FALSE, MOST_MISSED, LEAST_FOLLOWING = 0.15, 0.35, 0.8
# Pictures whose error is this many times a frozen frame's are a fault on any number of episodes.
CLEARLY_WORSE = 1.25


@dataclass(frozen=True)
class FrameError:
    """Root mean square, in levels, over the frames up to `steps` since the entry before."""

    steps: int
    imagined: float
    frozen: float


@dataclass(frozen=True, kw_only=True)
class TaskMetrics:
    failures: int
    successes: int
    other_successes: int
    """Of other tasks, which were replayed under this one's instruction."""
    false_success: float | None
    false_success_interval: tuple[float, ...] | None
    missed_success: float | None
    missed_success_interval: tuple[float, ...] | None
    wrong_task_success: float | None
    wrong_task_success_interval: tuple[float, ...] | None


@dataclass(frozen=True, kw_only=True)
class Audit:
    trusted: bool
    failed: bool
    """It showed a fault. With too few episodes, a world model may be neither trusted nor failed."""
    reasons: tuple[str, ...]
    fingerprint: str
    rule: SuccessRule
    episodes: int
    """With those of earlier audits of the same weights. Each counts once."""
    episodes_trained_on: int
    """Those were left out."""
    failures: int
    successes: int
    false_success: float | None
    false_success_interval: tuple[float, ...] | None
    missed_success: float | None
    missed_success_interval: tuple[float, ...] | None
    follows_actions: float | None
    follows_actions_interval: tuple[float, ...] | None
    picture_error: tuple[FrameError, ...]
    wrong_task_success: float | None = None
    """The share of real successes that it also rewards under another task's instruction."""
    wrong_task_success_interval: tuple[float, ...] | None = None
    tasks: dict[str, TaskMetrics] = field(default_factory=dict)
    """Empty where there is only one."""
    violations: dict[str, CostMetrics] = field(default_factory=dict)
    """For each channel that could be tested, and for `any`."""
    state_error: tuple[StateError, ...] = ()
    warnings: tuple[str, ...] = ()
    """Such as of the cost model and the state reader. They leave `trusted` as it is."""
    videos: tuple[str, ...] = ()

    @property
    def conclusive(self) -> bool:
        return self.trusted or self.failed


def rate_fault(
    flags: Sequence[bool], limit: float, fewest: float, finding: str, kind: str
) -> str | None:
    if not exceeds(flags, limit, fewest):
        return None
    share = Rate.of(flags).value
    return f"It {finding} {share:.0%} of {len(flags)} {kind}. The limit is {limit:.0%}."


def find_faults(
    false: Sequence[bool],
    missed: Sequence[bool],
    follows: Sequence[bool],
    errors: Sequence[FrameError],
) -> tuple[list[str], list[str]]:
    """The faults that were shown, and what there were too few episodes to show."""
    faults, gaps = [], []
    strays = [not flag for flag in follows]
    for flags, limit, fewest, kind, finding in (
        (false, MOST_FALSE, FEWEST_FAILURES, "real failures", "imagines success in"),
        (missed, MOST_MISSED, FEWEST_SUCCESSES, "real successes", "imagines failure in"),
        (
            strays,
            1 - LEAST_FOLLOWING,
            FEWEST_FAILURES,
            "episodes with actions of their own",
            "does as well with another's actions in",
        ),
    ):
        if fault := rate_fault(flags, limit, fewest, finding, kind):
            faults.append(fault)
        elif len(flags) < fewest:
            gaps.append(f"It was tested on {len(flags)} {kind}, and the audit needs {fewest}.")
    imagined = math.hypot(*(error.imagined for error in errors))
    frozen = math.hypot(*(error.frozen for error in errors))
    if errors and imagined >= frozen:
        shown = len(false) + len(missed) >= FEWEST_FAILURES or imagined > CLEARLY_WORSE * frozen
        (faults if shown else gaps).append(
            "Its frames are no more accurate than the first frame held still."
        )
    return faults, gaps
