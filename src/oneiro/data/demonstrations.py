"""The motion limits that a real robot's demonstrations give."""

from __future__ import annotations

from oneiro.core.limits import MotionLimits, demonstrated_limits
from oneiro.core.spec import Spec
from oneiro.data.corpus import Corpus
from oneiro.data.recorded_proposals import has_proposals


def motion_limits(corpus: Corpus, spec: Spec) -> MotionLimits:
    """Explored rollouts count only where there is nothing else, lest the limits grow by rounds."""
    every = range(len(corpus))
    shown = [number for number in every if not has_proposals(corpus.dataset_of(number))]
    episodes = list(corpus.stream(shown or every, frames=False))
    return demonstrated_limits(spec, [e.actions for e in episodes], [e.states for e in episodes])
