"""Dividing the budget of real episodes between learning and measuring."""

from __future__ import annotations

import math

from oneiro.core.errors import OneiroError
from oneiro.core.records import to_plain
from oneiro.evaluation.promotion import promotion_level
from oneiro.evaluation.safety import budgets_of_training
from oneiro.evaluation.settings import EvalSettings
from oneiro.evaluation.statistics import paired_p_value
from oneiro.rollout.settings import MAX_EPISODES
from oneiro.workflows.improve.settings import Loop
from oneiro.workflows.improve.stages import StageSettings

FEWEST_RECORDED, FEWEST_TO_DISTIL = 10, 12


def recorded_shares(loop: Loop, stages: StageSettings) -> tuple[int, ...]:
    """The episodes that each round records."""
    judged, looks = stages.eval.episodes, stages.train.eval
    level = promotion_level(loop.verdicts, bool(budgets_of_training(to_plain(stages.train))))
    if paired_p_value(judged, 0) >= level:
        raise OneiroError(
            f"eval.episodes is {judged}, with which no policy could ever be promoted. Raise it."
        )
    watched = looks.episodes * (1 + math.ceil(stages.train.iterations / looks.every))
    measured = loop.verdicts * _episodes_of(stages.eval) + loop.rounds * watched * bool(looks.env)
    measured += _episodes_of(stages.final) if stages.final else 0
    shown = stages.demonstrations.episodes if stages.demonstrations else 0
    share, extra = divmod(loop.budget - shown - measured, loop.rounds)
    if share < FEWEST_RECORDED:
        least = shown + measured + loop.rounds * FEWEST_RECORDED
        raise OneiroError(
            f"budget is {loop.budget}, but measuring takes {measured} episodes, and each of "
            f"{loop.rounds} rounds records at least {FEWEST_RECORDED}. Raise it above "
            f"{least - 1}, or lower rounds or eval.episodes."
        )
    scenes = min(share // stages.collect.takes, stages.keyframes.initial)
    if stages.distill and scenes < FEWEST_TO_DISTIL:
        raise OneiroError(
            f"A round may record only {scenes} scenes, which gives too few starts to check a "
            f"distilled world on. Raise budget until it has {FEWEST_TO_DISTIL}."
        )
    if share >= MAX_EPISODES:
        raise OneiroError(f"A round records fewer than {MAX_EPISODES:,} episodes. Lower budget.")
    return tuple(share + (number < extra) for number in range(loop.rounds))


def _episodes_of(evaluation: EvalSettings) -> int:
    return 2 * (evaluation.episodes + evaluation.violation_videos * bool(evaluation.repeat_unsafe))
