"""How closely a distilled world follows its teacher."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from oneiro.backend.noise import derive_seed
from oneiro.episodes.episode import Episode
from oneiro.rollout.actors import replaying
from oneiro.rollout.dreams import Takes, dream, lasted
from oneiro.world.config import CHUNK, Agreement, Fidelity
from oneiro.world.imagination import Imagination

SUCCESS_MARGIN, ORDER_MARGIN = 0.03, 0.10
FEWEST_PAIRS = 30


class Trial(NamedTuple):
    """A batch that the teacher has played, and then repeated blindly."""

    takes: Takes
    scripts: list[np.ndarray]
    first: np.ndarray  # [groups, size] outcomes
    again: np.ndarray


def teacher_trials(teacher: Imagination, batches: Iterable[Takes], seed: int) -> list[Trial]:
    """Apart from the student's turn, so that a GPU need not hold both."""
    trials = []
    for number, takes in enumerate(batches):
        played = dream(teacher, takes, _seed(seed, number, 0), record=False)
        scripts = [episode.actions for episode in played]
        again = _repeat(teacher, takes, scripts, _seed(seed, number, 1))
        trials.append(Trial(takes, scripts, _outcomes(teacher, played, scripts, takes), again))
    return trials


def measure_fidelity(student: Imagination, trials: Sequence[Trial], seed: int) -> Fidelity:
    outcomes = [
        (first, again, _repeat(student, takes, scripts, _seed(seed, number, 2)))
        for number, (takes, scripts, first, again) in enumerate(trials)
    ]
    return judge_fidelity(*map(np.concatenate, zip(*outcomes, strict=True)))


def _seed(seed: int, batch: int, turn: int) -> int:
    return derive_seed(seed, "fidelity", batch, turn)


def _repeat(world: Imagination, takes: Takes, scripts: list[np.ndarray], seed: int) -> np.ndarray:
    lengths = np.array([len(script) for script in scripts])
    act = replaying(scripts, CHUNK, world.world.config.spec.action, lengths.max())
    blind = replace(takes, act=act, lengths=lengths)
    return _outcomes(world, dream(world, blind, seed, record=False), scripts, takes)


def _outcomes(
    world: Imagination, episodes: list[Episode], scripts: list[np.ndarray], takes: Takes
) -> np.ndarray:
    rule, pairs = world.world.config.success, zip(episodes, scripts, strict=True)
    flags = [lasted(episode.success[: len(script)], rule) for episode, script in pairs]
    return np.reshape(flags, (-1, takes.group_size))


def judge_fidelity(first: np.ndarray, again: np.ndarray, student: np.ndarray) -> Fidelity:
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
