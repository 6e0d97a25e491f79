"""Dividing the budget of real episodes between learning and measuring."""

from __future__ import annotations

import math

from oneiro.core.errors import OneiroError
from oneiro.core.records import to_plain
from oneiro.evaluation.comparison.safety import budgets_of_training
from oneiro.pipeline.tables import episodes_of, share_out
from oneiro.workflows.improve.settings import Loop
from oneiro.workflows.improve.stages import StageSettings

FEWEST_TO_DISTIL = 12


def recorded_shares(loop: Loop, stages: StageSettings) -> tuple[int, ...]:
    """The episodes that each round records."""
    looks, budgeted = stages.train.eval, bool(budgets_of_training(to_plain(stages.train)))
    watched = looks.episodes * (1 + math.ceil(stages.train.iterations / looks.every))
    measured = loop.rounds * watched * bool(looks.env) + episodes_of(stages.final)
    shown = stages.demonstrations.episodes if stages.demonstrations else 0
    shares = share_out(loop, stages.eval, budgeted, shown, measured)
    scenes = min(min(shares) // stages.collect.takes, stages.keyframes.initial)
    if stages.distill and scenes < FEWEST_TO_DISTIL:
        raise OneiroError(
            f"A round may record only {scenes} scenes, which gives too few starts to check a "
            f"distilled world on. Raise budget until it has {FEWEST_TO_DISTIL}."
        )
    return shares
