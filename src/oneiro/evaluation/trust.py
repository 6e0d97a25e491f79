"""What an audit found, whether that earns trust, and the record that a world keeps of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from oneiro.core.files import fingerprint, read_document, write_document
from oneiro.core.spec import AUDIT_FILE
from oneiro.evaluation.readings import CostFigures, StateError
from oneiro.evaluation.statistics import rate
from oneiro.world.config import SuccessRule

FEWEST_FAILURES, FEWEST_SUCCESSES = 30, 20
MOST_FALSE, MOST_MISSED, LEAST_FOLLOWING = 0.15, 0.35, 0.8


@dataclass(frozen=True)
class PictureError:
    """Root mean square, in levels, over the frames up to `steps` since the entry before."""

    steps: int
    imagined: float
    frozen: float


@dataclass(frozen=True, kw_only=True)
class TaskFigures:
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
    """It showed a fault. With too few episodes, a world may be neither trusted nor failed."""
    reasons: tuple[str, ...]
    fingerprint: str
    rule: SuccessRule
    episodes: int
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
    picture_error: tuple[PictureError, ...]
    wrong_task_success: float | None = None
    """The share of real successes that it also pays under another task's instruction."""
    wrong_task_success_interval: tuple[float, ...] | None = None
    tasks: dict[str, TaskFigures] = field(default_factory=dict)
    """Empty where there is only one."""
    violations: dict[str, CostFigures] = field(default_factory=dict)
    """For each channel that could be tried, and for `any`."""
    state_error: tuple[StateError, ...] = ()
    warnings: tuple[str, ...] = ()
    """Such as of the cost head and the state reader. They leave `trusted` as it is."""
    videos: tuple[str, ...] = ()

    @property
    def conclusive(self) -> bool:
        return self.trusted or self.failed


def rate_fault(
    flags: Sequence[bool], limit: float, fewest: float, finding: str, kind: str
) -> str | None:
    """A rate beyond its limit is one given enough episodes, or if its whole interval is beyond."""
    share, interval = rate(flags)
    if share and interval and (share if len(flags) >= fewest else interval[0]) > limit + 1e-9:
        return f"It {finding} {share:.0%} of {len(flags)} {kind}. The limit is {limit:.0%}."
    return None


def find_faults(
    false: Sequence[bool],
    missed: Sequence[bool],
    follows: Sequence[bool],
    errors: Sequence[PictureError],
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
            gaps.append(f"It was tried on {len(flags)} {kind}, and trust takes {fewest}.")
    no_better = sum(e.imagined**2 for e in errors) >= sum(e.frozen**2 for e in errors)
    if errors and no_better:
        enough = len(false) + len(missed) >= FEWEST_FAILURES
        (faults if enough else gaps).append(
            "Its frames are no truer than the first frame held still."
        )
    return faults, gaps


def stored_audit(world: Path) -> Audit | None:
    """Only one of the weights that are there now, which found them trusted or failed."""
    found = _current_audit(world)
    return found if found and found.conclusive else None


def audited_costs(world: Path) -> dict[str, CostFigures] | None:
    """How the cost head that is there now did, in each channel and in `any`."""
    found = _current_audit(world)
    return (found and found.violations) or None


def store_audit(world: Path, new: Audit) -> None:
    """For `train`. Of success and of violations, what showed nothing does not replace what did."""
    old = _current_audit(world) or new
    violations = old.violations | {
        name: figures
        for name, figures in new.violations.items()
        if figures.telling or not old.violations.get(name, figures).telling
    }
    kept = new if new.conclusive or not old.conclusive else old
    if kept.conclusive or violations:
        # The warnings were about one audit's figures, and these may come from two.
        write_document(
            world / AUDIT_FILE, "audit", replace(kept, violations=violations, warnings=())
        )


def _current_audit(world: Path) -> Audit | None:
    path = world / AUDIT_FILE
    found = read_document(path, "audit", Audit) if path.is_file() else None
    return found if found and found.fingerprint == fingerprint(world) else None
