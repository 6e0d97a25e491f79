"""How closely a distilled world follows its teacher."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from oneiro.backend.noise import derive_seed
from oneiro.rollout.actors import replaying
from oneiro.rollout.dreams import Takes, dream, lasted
from oneiro.world.config import CHUNK, Agreement, Fidelity
from oneiro.world.imagination import Imagination

SUCCESS_MARGIN, ORDER_MARGIN = 0.03, 0.10
FEWEST_PAIRS = 30


def measure_fidelity(
    teacher: Imagination, student: Imagination, batches: Iterable[Takes], seed: int
) -> Fidelity:
    """The teacher plays each batch. Then it and the student repeat those actions blindly."""
    action = teacher.world.config.spec.action
    outcomes: list[list[np.ndarray]] = [[], [], []]
    for number, takes in enumerate(batches):
        seeds = [derive_seed(seed, "fidelity", number, turn) for turn in range(3)]
        played = [dream(teacher, takes, seeds[0], record=False)]
        scripts = [episode.actions for episode in played[0]]
        lengths = np.array([len(script) for script in scripts])
        for imagination, other in zip((teacher, student), seeds[1:], strict=True):
            act = replaying(scripts, CHUNK, action, lengths.max())
            played.append(
                dream(imagination, replace(takes, act=act, lengths=lengths), other, False)
            )
        for found, episodes in zip(outcomes, played, strict=True):
            flags = [lasted(e.success[:n]) for e, n in zip(episodes, lengths, strict=True)]
            found.append(np.reshape(flags, (-1, takes.group_size)))
    return judge_fidelity(*map(np.concatenate, outcomes))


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
