"""How often the sequential test promotes, and how many scenes it takes.

    python benchmarks/sequential_trials.py [RUNS]

Each row is computed exactly, and then simulated through the code that gives a robot its verdict.
The schedule is that of `oneiro schedule --success 0.4 --gain 0.3`. `alike` is the share of scenes
whose difficulty is the same for both policies: 0 makes their outcomes independent, and -1 opposite.
"""

import sys
from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
from scipy.stats import binom

from oneiro.core.protocol import Protocol
from oneiro.evaluation.comparison.promotion import decide
from oneiro.evaluation.comparison.schedule import Schedule, ScheduleSettings, plan_schedule
from oneiro.evaluation.comparison.sequential import endings, may_stop, operating_characteristics
from oneiro.evaluation.comparison.verdict import with_verdict
from oneiro.evaluation.comparison.widening import widened
from oneiro.evaluation.results import Score
from oneiro.evaluation.statistics import wilson_interval
from oneiro.evaluation.tally import split_rates, tally, task_fields

PROTOCOL = Protocol("robot", 1, 0, 0, 0.0, (), {})
# The baseline's success, the new policy's, `alike`, the tasks, and scenes between two looks.
CASES = [
    (0.4, 0.7, 0, 1, 1),
    (0.4, 0.7, 0, 2, 1),
    (0.4, 0.7, 0, 3, 1),
    (0.4, 0.7, 0.5, 1, 1),
    (0.4, 0.7, 0, 1, 10),
    (0.4, 0.7, 0, 1, 1000),
    (0.4, 0.6, 0, 1, 1),
    (0.4, 0.4, 0, 1, 1),
    (0.9, 0.9, 0, 1, 1),
    (0.5, 0.5, -1, 1, 1),
]


def scene_chances(before: float, after: float, alike: float) -> tuple[float, float]:
    """Of a win and of a loss."""
    extreme = min(before, after) if alike > 0 else max(0, before + after - 1)
    both = abs(alike) * extreme + (1 - abs(alike)) * before * after
    return after - both, before - both


def score(success: np.ndarray, tasks: tuple[str, ...]) -> Score:
    clean, names = np.zeros((len(success), 0), bool), {}
    if tasks:
        labels = [tasks[scene % len(tasks)] for scene in range(len(success))]
        names = task_fields(split_rates(labels, tasks, success, clean, ()), labels)
    numbers = tally(success, clean, ())
    return widened(Score(policy="", fingerprint="", protocol=PROTOCOL, **names, **numbers))


def run_trials(
    schedule: Schedule,
    before: float,
    after: float,
    alike: float,
    every: int,
    random: np.random.Generator,
) -> tuple[float, ...]:
    """Whether it promoted, the scenes, the gain, and whether each interval held the true rate."""
    first, second, tied = random.random((3, schedule.scenes))
    second = np.where(tied < abs(alike), first if alike > 0 else 1 - first, second)
    old, new = first < before, second < after
    looks = (*range(every, schedule.scenes, every), schedule.scenes)
    played = next(n for n in looks if may_stop(schedule, old[:n], new[:n]))
    scores = [score(side[:played], schedule.tasks) for side in (old, new)]
    result = with_verdict(scores[1], scores[0], schedule.test)
    covered = [
        own.success_interval[0] <= rate <= own.success_interval[1]
        for own, rate in zip(scores, (before, after), strict=True)
    ]
    return decide(result, rounds=1)[0], played, result.comparison.gain, *covered


def coverage(schedule: Schedule, before: float, after: float, alike: float) -> np.ndarray:
    """The chance that a policy's interval holds its true rate, at least: plain and widened."""
    win, loss = scene_chances(before, after, alike)
    both = np.clip((after - win) / max(1 - win - loss, 1e-12), 0, 1)  # Of a tie's two kinds.
    covered = np.zeros((2, 2))
    for played, wins, losses, chances, _ in endings(schedule, win, loss):
        shared = np.arange(played + 1)
        weights = chances[:, None] * binom.pmf(shared, (played - wins - losses)[:, None], both)
        low, high = intervals(played)
        for side, (own, rate) in enumerate([(losses, before), (wins, after)]):
            holds = ((low <= rate) & (rate <= high)).take(own[:, None] + shared, 1, mode="clip")
            covered[side] += (holds * weights).sum(axis=(1, 2))
    return covered.min(axis=0)


@cache
def intervals(played: int) -> np.ndarray:
    """[low and high, plain and widened, successes]"""
    plain = [wilson_interval(count, played) for count in range(played + 1)]
    wide = [score(np.arange(played) < count, ()).success_interval for count in range(played + 1)]
    return np.transpose([plain, wide], (2, 0, 1))


def main(runs: int) -> None:
    settings = ScheduleSettings(success=0.4, gain=0.3)
    print("before after alike tasks every most | exact: promoted scenes | simulated: promoted "
          "scenes gain-if-promoted coverage")  # fmt: skip
    for seed, (before, after, alike, tasks, every) in enumerate(CASES):
        schedule = plan_schedule(replace(settings, tasks=tuple("abc"[:tasks]) if tasks > 1 else ()))
        power, scenes = operating_characteristics(schedule, *scene_chances(before, after, alike))
        exact = f"{power:7.2%} {scenes:5.1f}" if every == 1 else " " * 13
        random = np.random.default_rng(seed)
        rows = [run_trials(schedule, before, after, alike, every, random) for _ in range(runs)]
        promoted, played, gain, *covered = np.transpose(rows)
        print(
            f"{before:.2f} {after:.2f} {alike:4} {tasks} {every:4} {schedule.scenes} | {exact} | "
            f"{promoted.mean():7.2%} {played.mean():5.1f} "
            f"{gain @ promoted / max(1, promoted.sum()):.3f} {np.mean(covered, axis=1).min():.1%}"
        )
    # Between equal policies, only the share of scenes in which they differ matters.
    schedule, fixed = (plan_schedule(replace(settings, sequential=s)) for s in (True, False))
    false = max(operating_characteristics(schedule, s, s)[0] for s in np.linspace(0, 0.5, 101))
    print(f"The fixed test takes {fixed.scenes} scenes, and finds the gain in {fixed.power:.2%}.")
    print(f"Equal policies, exact, at worst: {false:.2%} promoted.")
    rates = np.arange(1, 20) / 20
    cases = product(rates, rates, (-1, 0, 0.7))
    plain, wide = np.min([coverage(schedule, *case) for case in cases], axis=0)
    print(f"Coverage, exact, at worst: {wide:.1%} (plain Wilson intervals: {plain:.1%}).")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 4000)
