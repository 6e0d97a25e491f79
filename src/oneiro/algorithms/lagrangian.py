"""The controller of a Lagrange multiplier, which makes a cost settle at its budget."""

from __future__ import annotations

from dataclasses import dataclass, replace

# How much of a smoothed figure each iteration leaves as it was.
SMOOTHING = 0.7


@dataclass(frozen=True)
class Gains:
    proportional: float
    integral: float
    cap: float


@dataclass(frozen=True)
class Multiplier:
    """A PI controller's state. Without a proportional gain it is plain dual ascent."""

    channel: str
    budget: float
    value: float = 0.0
    integral: float = 0.0
    excess: float = 0.0
    """Of the cost over its budget, smoothed."""

    def stepped(self, excess: float, gains: Gains) -> Multiplier:
        integral = _within(self.integral + gains.integral * excess, gains.cap)
        recent = smoothed(self.excess, excess)
        value = _within(integral + gains.proportional * recent, gains.cap)
        return replace(self, value=value, integral=integral, excess=recent)


def smoothed(earlier: float, latest: float) -> float:
    return SMOOTHING * earlier + (1 - SMOOTHING) * latest


def _within(value: float, cap: float) -> float:
    return min(max(value, 0.0), cap)
