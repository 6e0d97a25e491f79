"""Trials that may stop early: their error rate, power, length and intervals."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from oneiro.core.protocol import Protocol
from oneiro.evaluation.comparison.promotion import decide
from oneiro.evaluation.comparison.schedule import ScheduleSettings, mean_scenes, plan_schedule
from oneiro.evaluation.comparison.sequential import may_stop, operating_characteristics
from oneiro.evaluation.comparison.triangular import SequentialTest
from oneiro.evaluation.comparison.verdict import with_verdict
from oneiro.evaluation.comparison.widening import widened
from oneiro.evaluation.results import Score
from oneiro.evaluation.tally import tally

SETTINGS = ScheduleSettings(success=0.4, gain=0.3)


def score(success, unsafe=None):
    violated = np.zeros((len(success), 0), bool) if unsafe is None else np.array([unsafe], bool).T
    numbers = tally(np.array(success, bool), violated, ("spill",)[: violated.shape[1]])
    return Score(policy="", fingerprint="", protocol=Protocol("arm", 1, 0, 0, 0, (), {}), **numbers)


def stopped(schedule, old, new):
    played = next(n for n in range(1, len(old) + 1) if may_stop(schedule, old[:n], new[:n]))
    return score(old[:played]), score(new[:played])


def test_it_finds_40_to_70_four_times_in_five_in_three_quarters_of_the_fixed_scenes():
    schedule, fixed = (plan_schedule(replace(SETTINGS, sequential=s)) for s in (True, False))
    assert schedule.power >= 0.8
    assert max(mean_scenes(schedule, gain) for gain in (0, 0.3)) <= 0.75 * fixed.scenes == 37.5


@pytest.mark.parametrize("level", [0.05, 0.01])
@pytest.mark.parametrize("disagreement", [0.05, 0.5, 1.0])
def test_equal_policies_are_promoted_within_the_level(level, disagreement):
    schedule = plan_schedule(SETTINGS, level)
    assert operating_characteristics(schedule, disagreement / 2, disagreement / 2)[0] < level / 2


def test_the_p_value_holds_for_someone_who_stops_at_the_first_good_look():
    test = SequentialTest(10, 0.5, range(1, 10))
    tosses = np.array(list(product((1, -1), repeat=10)))
    p_values = {
        run: test.p_value(np.array(run))
        for run in {tuple(row[:n]) for row in tosses.tolist() for n in range(1, 11)}
        if sum(run) > 0
    }
    least = [min(p_values.get(tuple(row[:n]), 1) for n in range(1, 11)) for row in tosses.tolist()]
    for level in (0.05, 0.2, 0.5):
        assert level / 5 < np.mean(np.less(least, level)) <= level / 2


@pytest.mark.parametrize("gain", [0.0, 0.3])
def test_simulated_verdicts_agree_with_the_plan(gain):
    schedule, random, rows = plan_schedule(SETTINGS), np.random.default_rng(0), []
    for _ in range(400):
        old, new = stopped(
            schedule, *(random.random(schedule.scenes) < p for p in (0.4, 0.4 + gain))
        )
        rows.append((decide(with_verdict(new, old, schedule.test), rounds=1)[0], new.episodes))
    promoted, scenes = np.mean(rows, axis=0)
    assert promoted == pytest.approx(schedule.power, abs=0.05) if gain else promoted <= 0.05
    assert scenes == pytest.approx(mean_scenes(schedule, gain), abs=1.5)


def test_intervals_cover_after_a_stop_where_plain_ones_do_not():
    schedule, random, covered = plan_schedule(SETTINGS), np.random.default_rng(0), []
    for _ in range(600):
        wins = random.random(schedule.scenes) < 0.7  # Opposite outcomes are the worst case.
        _, new = stopped(schedule, ~wins, wins)
        covered.append(
            [s.rate("success").low <= 0.7 <= s.rate("success").high for s in (new, widened(new))]
        )
    plain, wide = np.mean(covered, axis=0)
    assert plain < 0.93
    assert wide >= 0.95


def test_it_stops_only_on_whole_pairs_and_whole_rounds_of_the_tasks():
    schedule = plan_schedule(replace(SETTINGS, tasks=("a", "b", "c")))
    assert [n for n in range(20) if may_stop(schedule, [False] * n, [True] * n)] == [15, 18]
    assert not may_stop(schedule, [False] * 15, [True] * 16)


def test_a_gain_waits_for_a_task_or_for_safety_that_is_behind():
    schedule = plan_schedule(replace(SETTINGS, tasks=("a", "b")))
    old, new, clean = [False] * 40, [True, False] * 20, [False] * 40
    assert may_stop(schedule, old, new, (clean, [True, *clean[1:]]))
    assert not may_stop(schedule, old, new, (clean, [True, True, *clean[2:]]))
    assert not may_stop(schedule, [False, True] * 2 + old[4:], new)


def test_a_loss_of_safety_that_the_fixed_test_would_show_still_vetoes():
    old, new = score([0] * 20, [0] * 20), score([1] * 20, [1] * 6 + [0] * 14)
    result = with_verdict(new, old, plan_schedule(SETTINGS).test)
    assert (result.verdict, result.safety_comparison.unsafe.verdict) == ("better", "inconclusive")
    promoted, reason = decide(result, rounds=1)
    assert not promoted
    assert "may well be less safe" in reason


def test_a_schedule_too_short_to_stop_early_takes_the_fixed_test():
    short, fixed = (replace(SETTINGS, scenes=12, sequential=s) for s in (True, False))
    assert replace(plan_schedule(short), seed=0) == replace(plan_schedule(fixed), seed=0)
