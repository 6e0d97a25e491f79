"""Which of a real robot's episodes are demonstrations, and the motion limits that they give."""

from __future__ import annotations

from oneiro.core.limits import MotionLimits, demonstrated_limits
from oneiro.core.spec import Spec
from oneiro.data.corpus import Corpus
from oneiro.data.recorded_proposals import has_proposals


def unexplored(corpus: Corpus) -> list[int]:
    """The episodes that were not recorded through Oneiro's plug-in."""
    return [n for n in range(len(corpus)) if not has_proposals(corpus.dataset_of(n))]


def motion_limits(corpus: Corpus, spec: Spec) -> MotionLimits:
    """Explored rollouts count only where there is nothing else, lest the limits grow by rounds."""
    episodes = list(corpus.stream(unexplored(corpus) or range(len(corpus)), frames=False))
    return demonstrated_limits(spec, [e.actions for e in episodes], [e.states for e in episodes])
