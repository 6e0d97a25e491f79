"""A paired test that may stop early, with straight boundaries as in the triangular test.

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

from oneiro.evaluation.statistics import paired_p_value

# Added to the tosses so far, as a share of all that are expected, so that a short run of early
# wins does not use up the error rate.
PRIOR_TOSSES = 0.55
# The futility line's ends, in standard deviations of the lead after the last scene.
FUTILITY_START, FUTILITY_END = -1.0, 1.5
FAIR_TOSS = np.array([0.5, 0.5])


@dataclass(frozen=True)
class SequentialTest:
    scenes: int
    """The most that may be played."""
    disagreement: float
    """The share of scenes expected to be wins or losses. It shapes the test, not its error rate."""
    looks: range = range(0)
    """The numbers of scenes after which the trials may end early."""

    def p_value(self, changes: np.ndarray) -> float:
        """Two-sided, from [N] scenes in order: 1 for a win, -1 for a loss and otherwise 0.

        Playing on past a look does not lose its evidence, as long as all N scenes bear it out.
        """
        wins, losses = int((changes > 0).sum()), int((changes < 0).sum())
        evidence = self._best_evidence(changes if wins >= losses else -changes)
        return max(min(1.0, 2 * self._chance_of_reaching(evidence)), paired_p_value(wins, losses))

    def shows_gain(self, changes: np.ndarray, level: float) -> bool:
        """Whether the new policy leads with a p-value below `level`."""
        if changes.sum() <= 0 or self._best_evidence(changes) < _evidence_needed(self, level):
            return False
        return paired_p_value(int((changes > 0).sum()), int((changes < 0).sum())) < level

    def leads_needed(self, level: float) -> np.ndarray:
        """[scenes + 1]: for each count of wins plus losses, the least lead that shows a gain."""
        return self._leads(_evidence_needed(self, level))

    def futile_lead(self, played: int) -> float:
        """With a lead of at most this, the remaining scenes are unlikely to show a gain."""
        position = FUTILITY_START + (FUTILITY_END - FUTILITY_START) * played / self.scenes
        return position * math.sqrt(self.scenes * self.disagreement)

    @property
    def _prior_tosses(self) -> float:
        return PRIOR_TOSSES * self.scenes * self.disagreement

    def _best_evidence(self, changes: np.ndarray) -> float:
        """The largest lead per toss, at any look so far or now."""
        evidence = changes.cumsum() / (np.abs(changes).cumsum() + self._prior_tosses)
        looked = evidence[self.looks.start - 1 :: self.looks.step] if self.looks else ()
        return float(np.max(looked, initial=evidence[-1]))

    def _leads(self, evidence: float) -> np.ndarray:
        return np.ceil(evidence * (np.arange(self.scenes + 1) + self._prior_tosses) - 1e-9)

    def _chance_of_reaching(self, evidence: float, enough: float = 1.0) -> float:
        """That fair tosses ever give a lead with this much evidence. It stops above `enough`."""
        if evidence <= 0:
            return 1.0
        wins_needed = np.ceil((self._leads(evidence) + np.arange(self.scenes + 1)) / 2).astype(int)
        chances, reached = np.ones(1), 0.0  # Of each number of wins, having not yet reached it.
        for needed in wins_needed[1:].tolist():
            chances = np.convolve(chances, FAIR_TOSS)
            if len(chances) > needed:  # A toss adds at most one win, and `needed` never falls.
                chances, reached = chances[:needed], reached + float(chances[needed])
            if reached > enough:
                break
        return reached


@lru_cache(maxsize=64)
def _evidence_needed(test: SequentialTest, level: float) -> float:
    """By bisection. If no run of wins is long enough, it is 1, which no lead reaches."""
    too_little, enough = 0.0, 1.0
    while enough - too_little > 1e-6:
        middle = (too_little + enough) / 2
        if test._chance_of_reaching(middle, level / 2) < level / 2:
            enough = middle
        else:
            too_little = middle
    return enough
