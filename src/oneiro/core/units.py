"""Refusing two ranges of numbers that cannot be in one unit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.core.spec import ActionSpec

# A whole turn, with room for rounding. Radians and metres stay within it.
TURN = 6.3
# Degrees are 57 times radians. A joint may also move less in one recording than in the other.
SUSPECT_RATIO, SURE_RATIO = 12, 30
# A declared range is all that a joint can do, so less than that shows other units.
DECLARED_RATIO = 4
# No joint in radians is declared to go further.
MOST_DECLARED_RADIANS = 4 * TURN
MISMATCH = (
    "They cannot be in one unit: think of degrees and radians, millimetres and metres, or scaled "
    "and raw numbers."
)
DATASET_REMEDY = "Convert one side's columns, or leave it out."
_POLICY_REMEDY = "Fit the policy to episodes in the robot's units, or convert them in the env."
_ENV_REMEDY = " If an env declares another range than it takes, correct its action space."


@dataclass(frozen=True)
class Extent:
    """[D] the least and the greatest value of each number, and whose they are."""

    owner: object
    low: np.ndarray
    high: np.ndarray
    declared: np.ndarray | bool = False
    """The numbers whose range is a limit, and was not measured."""
    loose: np.ndarray | bool = False
    """The numbers whose range may be far wider than any action that is meant."""

    @classmethod
    def of(cls, action: ActionSpec, owner: object) -> Extent:
        """A spec does not say where its range came from. An exactly symmetric one is declared."""
        low, high = np.array(action.low), np.array(action.high)
        declared = low == -high
        loose = declared & (~action.is_absolute | (high <= MOST_DECLARED_RADIANS))
        return cls(owner, low, high, declared, loose)

    @property
    def reach(self) -> np.ndarray:
        return np.asarray(np.maximum(-self.low, self.high))

    def span(self, number: int) -> str:
        return f"from {self.low[number]:.3g} to {self.high[number]:.3g} in {self.owner}"


def require_same_units(
    names: Sequence[str],
    first: Extent,
    second: Extent,
    least: int = 1,
    remedy: str = DATASET_REMEDY,
) -> None:
    """At `least` so many numbers must be too large for radians, or most be far too large."""
    for small, large in ((first, second), (second, first)):
        shown = np.where(large.loose, 0, large.reach)
        moving = (small.reach > 0) & (large.reach > 0)
        far = moving & (shown > SURE_RATIO * small.reach)
        ratio = np.where(small.declared, DECLARED_RATIO, SUSPECT_RATIO)
        beyond = beyond_radians(small.reach, shown, ratio)
        if beyond.sum() >= least or far.sum() > max(moving.sum() / 2, 1):
            number = int(np.argmax(shown * (beyond | far)))
            hint = _ENV_REMEDY if np.any(first.declared | second.declared) else ""
            raise OneiroError(
                f"'{names[number]}' runs {first.span(number)}, and {second.span(number)}. "
                f"{MISMATCH} {remedy}{hint}"
            )


def require_units_of_robot(own: ActionSpec, policy: object, robot: ActionSpec) -> None:
    """`own` is what a policy was fitted to. Other sizes and kinds are for `require_compatible`."""
    if own.size != robot.size or (own.kinds != robot.kinds and not (own.assumed or robot.assumed)):
        return
    kinds = own.kinds if robot.assumed else robot.kinds
    fitted = Extent.of(replace(own, kinds=kinds), f"the policy {policy}")
    taken = Extent.of(replace(robot, kinds=kinds), "the robot's actions")
    # A policy may use all of its range, so against a robot's limit all of it counts.
    fitted = replace(fitted, loose=fitted.loose & np.logical_not(taken.declared))
    require_same_units(robot.names, fitted, taken, remedy=_POLICY_REMEDY)


def beyond_radians(
    small: np.ndarray, large: np.ndarray, ratio: np.ndarray | float = SUSPECT_RATIO
) -> np.ndarray:
    """[D] the numbers that could be radians or metres in `small`, and cannot in `large`.

    They must outnumber those that are large in `small`. A few such are grippers of 0 to 100, but
    many are an arm in degrees, whose other joints only moved less.
    """
    grown = (small > 0) & (small <= TURN) & (large > TURN) & (large > ratio * small)
    return np.asarray(grown & (grown.sum() > (small > TURN).sum()))
