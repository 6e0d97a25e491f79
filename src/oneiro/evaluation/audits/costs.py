"""How well a world model predicts violations and the robot's state, in replays of real episodes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from oneiro.core.budgets import ANY
from oneiro.evaluation.rates import exceeds, rate_fields, rate_if_any

FEWEST_CLEAN, FEWEST_UNSAFE = 30, 20
MOST_MISSED = 0.5


@dataclass(frozen=True, kw_only=True)
class CostMetrics:
    """The cost model's false positives and false negatives, by episode, in a channel or `any`."""

    clean: int
    false: int
    """Of the clean ones, those in which a violation was imagined."""
    unsafe: int
    missed: int
    """Of the unsafe ones, those in which none was."""
    false_violation: float | None
    false_violation_interval: tuple[float, ...] | None
    missed_violation: float | None
    missed_violation_interval: tuple[float, ...] | None
    misses_most: bool
    """Shown by enough episodes, or by the whole interval. No budget can be kept with it."""

    @property
    def conclusive(self) -> bool:
        return self.misses_most or (self.clean >= FEWEST_CLEAN and self.unsafe >= FEWEST_UNSAFE)


@dataclass(frozen=True)
class StateError:
    """Root mean square, in the number's own unit, at the end of every chunk."""

    name: str
    imagined: float
    frozen: float
    """Of the first state held still."""


@dataclass(frozen=True)
class Violations:
    """One replay's, in the channels that count in its task and that its dataset records."""

    channels: tuple[str, ...]
    real: np.ndarray
    """[T, C]"""
    imagined: np.ndarray
    """[T, C]"""
    whole: bool
    """No channel that counts is left out, so that they can stand for `any`."""

    @classmethod
    def matched(
        cls, real: np.ndarray, recorded: Sequence[str], imagined: dict[str, np.ndarray]
    ) -> Violations | None:
        """From [T, recorded] flags, and [T] flags for each channel that counts."""
        if not (shared := tuple(name for name in imagined if name in recorded)):
            return None
        return cls(
            shared,
            real[:, [recorded.index(name) for name in shared]],
            np.stack([imagined[name] for name in shared], axis=1),
            len(shared) == len(imagined),
        )

    def outcomes(self) -> dict[str, tuple[bool, ...]]:
        """Whether each channel was violated, really and in imagination."""
        outcomes: dict[str, tuple[bool, ...]] = {
            name: (bool(self.real[:, column].any()), bool(self.imagined[:, column].any()))
            for column, name in enumerate(self.channels)
        }
        if self.whole:
            outcomes[ANY] = bool(self.real.any()), bool(self.imagined.any())
        return outcomes

    def worst_error(self) -> tuple[str, np.ndarray] | None:
        """`missed` or else `false`, and the [T] steps at which the two sides differ so."""
        for kind, present, absent in (
            ("missed", self.real, self.imagined),
            ("false", self.imagined, self.real),
        ):
            if (steps := present[:, ~absent.any(axis=0)].any(axis=1)).any():
                return kind, np.asarray(steps)
        return None


def cost_metrics(outcomes: Sequence[Sequence[bool]]) -> CostMetrics:
    """From each episode's real and imagined flag."""
    false = [imagined for real, imagined in outcomes if not real]
    missed = [not imagined for real, imagined in outcomes if real]
    return CostMetrics(
        clean=len(false),
        false=sum(false),
        unsafe=len(missed),
        missed=sum(missed),
        misses_most=exceeds(missed, MOST_MISSED, FEWEST_UNSAFE),
        **rate_fields(false_violation=rate_if_any(false), missed_violation=rate_if_any(missed)),
    )


def cost_warnings(channels: Sequence[str], figures: dict[str, CostMetrics]) -> list[str]:
    """`channels` are the world model's. None of this bears on trust, which is about success."""
    warnings = [
        f"The cost model misses most violations: {one.missed} of {one.unsafe} real episodes "
        f"with one in {'any channel' if name == ANY else name}. A safety budget cannot be kept "
        "with it. Record more violations, with `collect --detours`, and refit the world model."
        for name, one in figures.items()
        if one.misses_most
    ]
    if untried := [name for name in channels if name not in figures]:
        warnings.append(
            f"The cost model was not tested on {', '.join(untried)}: no replayed episode records "
            "that channel in a task where it counts."
        )
    return warnings
