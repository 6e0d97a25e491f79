"""A paired test that may stop early, after Whitehead's triangular test.

Only scenes in which one policy alone succeeded count: the new policy's wins and its losses. Between
equal policies each is a coin toss, whatever the success rate and however alike a scene makes its
two outcomes. The p-value is the exact chance that such tosses would *ever* have given so clear a
lead, so it holds whenever and for whatever reason the trials stop.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

# The futility line's ends, in standard deviations of the lead after the last scene.
FUTILITY_START, FUTILITY_END = -1.0, 1.5


@dataclass(frozen=True)
class SequentialTest:
    scenes: int
    """The most that may be played."""
    disagreement: float
    """The share of scenes expected to be wins or losses. It shapes the test, not its error rate."""

    def p_value(self, wins: int, losses: int) -> float:
        """Two-sided, and valid at any stopping time."""
        evidence = abs(wins - losses) / (wins + losses + self._offset)
        return min(1.0, 2 * self._chance_of_reaching(evidence))

    def leads_needed(self, level: float) -> np.ndarray:
        """[scenes + 1]: for each count of wins plus losses, the least lead with p < `level`."""
        return _leads_needed(self, level)

    def futile_lead(self, played: int) -> float:
        """With a lead of at most this, the remaining scenes are unlikely to show a gain."""
        position = FUTILITY_START + (FUTILITY_END - FUTILITY_START) * played / self.scenes
        return position * math.sqrt(self.scenes * self.disagreement)

    @property
    def _offset(self) -> float:
        """Keeps a short run of early wins from using up the error rate."""
        return 0.55 * self.scenes * self.disagreement

    def _leads(self, evidence: float) -> np.ndarray:
        return np.ceil(evidence * (np.arange(self.scenes + 1) + self._offset) - 1e-9)

    def _chance_of_reaching(self, evidence: float) -> float:
        """That fair tosses ever give a lead with this much evidence, in one direction."""
        if evidence <= 0:
            return 1.0
        wins_needed = np.ceil((self._leads(evidence) + np.arange(self.scenes + 1)) / 2).astype(int)
        chances = np.zeros(self.scenes + 1)  # Of each number of wins, having not yet reached it.
        chances[0], reached = 1.0, 0.0
        for tosses in range(1, self.scenes + 1):
            chances[1 : tosses + 1] += chances[:tosses].copy()
            chances[: tosses + 1] /= 2
            reached += chances[wins_needed[tosses] : tosses + 1].sum()
            chances[wins_needed[tosses] : tosses + 1] = 0
        return float(reached)


@lru_cache(maxsize=64)
def _leads_needed(test: SequentialTest, level: float) -> np.ndarray:
    too_little, enough = 0.0, 1.0
    while enough - too_little > 1e-9:
        middle = (too_little + enough) / 2
        if 2 * test._chance_of_reaching(middle) < level:
            enough = middle
        else:
            too_little = middle
    return test._leads(enough)
