"""How closely a distilled world model follows its teacher."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from oneiro.backend.noise import derive_seed
from oneiro.rollout.actors import replaying
from oneiro.rollout.imagined import RolloutBatch, Trajectory, imagine
from oneiro.world_model.video.config import CHUNK, Agreement, Fidelity
from oneiro.world_model.video.imagination import Imagination
from oneiro.world_model.video.success import succeeds

SUCCESS_MARGIN, ORDER_MARGIN = 0.03, 0.10
FEWEST_PAIRS = 30


class Trial(NamedTuple):
    """A batch that the teacher has played, and then repeated blindly."""

    batch: RolloutBatch
    scripts: list[np.ndarray]
    first: np.ndarray  # [groups, size] outcomes
    again: np.ndarray


def teacher_trials(teacher: Imagination, batches: Iterable[RolloutBatch], seed: int) -> list[Trial]:
    """Apart from the student's turn, so that a GPU need not hold both."""
    trials = []
    for number, batch in enumerate(batches):
        played = imagine(teacher, batch, derive_seed(seed, "fidelity", number, 0), record=False)
        scripts = [trajectory.actions for trajectory in played]
        again = _repeat(teacher, batch, scripts, derive_seed(seed, "fidelity", number, 1))
        trials.append(Trial(batch, scripts, _outcomes(teacher, played, scripts, batch), again))
    return trials


def measure_fidelity(student: Imagination, trials: Sequence[Trial], seed: int) -> Fidelity:
    outcomes = [
        (first, again, _repeat(student, batch, scripts, derive_seed(seed, "fidelity", number, 2)))
        for number, (batch, scripts, first, again) in enumerate(trials)
    ]
    return fidelity_of_outcomes(*map(np.concatenate, zip(*outcomes, strict=True)))


def _repeat(
    world: Imagination, batch: RolloutBatch, scripts: list[np.ndarray], seed: int
) -> np.ndarray:
    lengths = np.array([len(script) for script in scripts])
    act = replaying(scripts, CHUNK, world.world.config.spec.action, lengths.max())
    blind = replace(batch, act=act, lengths=lengths)
    return _outcomes(world, imagine(world, blind, seed, record=False), scripts, batch)


def _outcomes(
    world: Imagination, played: list[Trajectory], scripts: list[np.ndarray], batch: RolloutBatch
) -> np.ndarray:
    rule, pairs = world.world.config.success, zip(played, scripts, strict=True)
    flags = [succeeds(trajectory.success[: len(script)], rule) for trajectory, script in pairs]
    return np.reshape(flags, (-1, batch.group_size))


def fidelity_of_outcomes(first: np.ndarray, again: np.ndarray, student: np.ndarray) -> Fidelity:
    """From [groups, size] outcomes: the teacher's, the teacher's again, and the student's."""
    own, theirs = agreement(first, again), agreement(first, student)
    pairs, shortfalls = int(_wins(first).sum()), []
    if round(own.success - theirs.success, 9) > SUCCESS_MARGIN:
        shortfalls.append(
            f"it agrees on {theirs.success:.0%} of imagined outcomes, and the teacher agrees with "
            f"itself on {own.success:.0%}. Distil for longer, or with more --sampler.steps."
        )
    if pairs < FEWEST_PAIRS or own.order is None or theirs.order is None:
        shortfalls.append(
            f"only {pairs} pairs of rollouts differed in the teacher, too few to show that it "
            "ranks them alike. Raise --fidelity-groups or --exploration."
        )
    elif round(own.order - theirs.order, 9) > ORDER_MARGIN:
        shortfalls.append(
            f"it ranks {theirs.order:.0%} of pairs as the teacher did, and the teacher repeats "
            f"{own.order:.0%}. Distil for longer, or with more --rollouts."
        )
    return Fidelity(first.size, pairs, theirs, own, tuple(shortfalls))


def agreement(first: np.ndarray, second: np.ndarray) -> Agreement:
    wins = _wins(first)
    order = float((wins & _wins(second)).sum() / wins.sum()) if wins.any() else None
    return Agreement(float((first == second).mean()), order)


def _wins(outcomes: np.ndarray) -> np.ndarray:
    """[groups, size, size]: true where the first rollout succeeded and the second did not."""
    return np.asarray(outcomes[:, :, None] & ~outcomes[:, None, :])
