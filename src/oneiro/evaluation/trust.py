"""What an audit found, whether that earns trust, and the record that a world keeps of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from oneiro.core.files import fingerprint, read_document
from oneiro.evaluation.statistics import wilson_interval
from oneiro.world.config import AUDIT_FILE, SuccessRule

FEWEST_FAILURES, FEWEST_SUCCESSES = 30, 20
MOST_FALSE, MOST_MISSED, LEAST_FOLLOWING = 0.15, 0.35, 0.8


@dataclass(frozen=True)
class PictureError:
    """Root mean square, in levels, over the frames up to `steps` since the entry before."""

    steps: int
    imagined: float
    frozen: float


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
    videos: tuple[str, ...] = ()


def rate(flags: Sequence[bool]) -> tuple[float | None, tuple[float, ...] | None]:
    return (
        (sum(flags) / len(flags), wilson_interval(sum(flags), len(flags)))
        if flags
        else (None, None)
    )


def find_faults(
    false: Sequence[bool],
    missed: Sequence[bool],
    follows: Sequence[bool],
    errors: Sequence[PictureError],
) -> tuple[list[str], list[str]]:
    """The faults that were shown, and what there were too few episodes to show.

    A rate beyond its limit is a fault given enough episodes, or if its whole interval is beyond.
    """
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
        share, interval = rate(flags)
        if share and interval and (share if len(flags) >= fewest else interval[0]) > limit + 1e-9:
            faults.append(
                f"It {finding} {share:.0%} of {len(flags)} {kind}. The limit is {limit:.0%}."
            )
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
    """Only one of the weights that are there now."""
    path = world / AUDIT_FILE
    found = read_document(path, "audit", Audit) if path.is_file() else None
    return found if found and found.fingerprint == fingerprint(world) else None
