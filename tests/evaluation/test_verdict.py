"""Intervals, exact tests and the verdict."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from oneiro.core.errors import OneiroError
from oneiro.core.files import write_json
from oneiro.evaluation.comparison.verdict import compare, with_verdict
from oneiro.evaluation.rates import Rate, rate_fields
from oneiro.evaluation.results import Evaluation, Protocol
from oneiro.evaluation.statistics import paired_p_value, unpaired_p_value, wilson_interval
from oneiro.evaluation.tally import tally

PROTOCOL = Protocol("tabletop", 1, 48, 8, 0.0, (0.0, -1.0), {"mujoco": "4.2.0"})


def score(outcomes, **protocol):
    fields = tally(np.array(outcomes, bool), np.zeros((len(outcomes), 0), bool), ())
    return Evaluation(policy="p", fingerprint="f", protocol=replace(PROTOCOL, **protocol), **fields)


def successes(count, episodes, **protocol):
    return score([1] * count + [0] * (episodes - count), **protocol)


def test_four_against_ten_of_25_unpaired_is_inconclusive(oneiro, tmp_path):
    write_json(tmp_path / "a.json", successes(4, 25, seed=1).to_json())
    write_json(tmp_path / "b.json", successes(10, 25, seed=2).to_json())
    result = oneiro("compare", tmp_path / "a.json", tmp_path / "b.json")
    assert result["baseline"]["success_interval"] == pytest.approx([0.064, 0.347], abs=5e-4)
    assert result["success_interval"] == pytest.approx([0.234, 0.593], abs=5e-4)
    assert result["verdict"] == "inconclusive"
    assert result["comparison"]["p_value"] == pytest.approx(0.1137, abs=1e-4)
    assert not result["comparison"]["paired"]
    assert oneiro.call("compare", tmp_path / "a.json", tmp_path / "b.json") == 0
    assert f"About {result['comparison']['episodes_to_settle']} episodes" in oneiro.out


@pytest.mark.parametrize("seed", [1, 2], ids=["paired", "unpaired"])
def test_the_episodes_to_settle_do_settle_four_times_in_five(seed):
    random = np.random.default_rng(0)
    before, after = [1] * 4 + [0] * 21, [0] * 2 + [1] * 10 + [0] * 13
    needed = compare(score(before), score(after, seed=seed)).episodes_to_settle

    def verdict():
        first = random.integers(25, size=needed)
        second = first if seed == 1 else random.integers(25, size=needed)
        return compare(
            score(np.take(before, first)), score(np.take(after, second), seed=seed)
        ).verdict

    assert 0.75 < np.mean([verdict() == "better" for _ in range(500)]) < 0.9


@pytest.mark.parametrize(
    ("wins", "losses", "verdict"),
    [(6, 0, "better"), (5, 0, "inconclusive"), (0, 6, "worse"), (0, 0, "inconclusive")],
)
def test_a_paired_verdict_rests_on_the_disagreements_alone(wins, losses, verdict):
    agreed = [1] * 50 + [0] * 50
    before, after = [0] * wins + [1] * losses, [1] * wins + [0] * losses
    found = compare(score(before + agreed), score(after + agreed))
    assert (found.verdict, found.wins, found.losses) == (verdict, wins, losses)


def test_a_refusal_names_what_differs_between_protocols():
    other = successes(5, 10, exploration=1.6, rest_action=(0.0, 1.0), versions={"mujoco": "4.3.0"})
    with pytest.raises(OneiroError) as refusal:
        compare(successes(5, 10), other)
    for difference in (
        "exploration: 0.0 against 1.6",
        "rest_action: [0.0, -1.0] against [0.0, 1.0]",
        "versions.mujoco: 4.2.0 against 4.3.0",
    ):
        assert difference in str(refusal.value)


def test_a_better_but_less_safe_policy_gets_a_warning():
    before, after = successes(2, 20), successes(18, 20)
    reckless = replace(after, unsafe=0.5, unsafe_outcomes=(1, 0) * 10)
    assert with_verdict(after, before).warnings == ()
    assert with_verdict(before, reckless).warnings == ()
    (warning,) = with_verdict(reckless, before).warnings
    assert "less safe: 50%" in warning


def test_a_warning_about_both_policies_is_given_once():
    warned = replace(score([0, 1]), warnings=("Unequal shares.",))
    assert with_verdict(warned, warned).warnings == ("Unequal shares.",)


def test_safe_success_needs_both():
    violated = np.array([[1, 0], [0, 0], [0, 1], [0, 0]], bool)
    found = tally(np.array([1, 1, 0, 0], bool), violated, ("a", "b"))
    assert (found["success"], found["unsafe"], found["safe_success"]) == (0.5, 0.5, 0.25)
    assert found["violations"] == {"a": 0.25, "b": 0.25}


@given(st.integers(0, 200), st.integers(0, 200))
def test_the_paired_test_is_the_exact_binomial_tail(wins, losses):
    tail = sum(math.comb(wins + losses, k) for k in range(min(wins, losses) + 1))
    assert paired_p_value(wins, losses) == pytest.approx(min(1, 2 * tail / 2 ** (wins + losses)))


@given(st.integers(0, 30), st.integers(1, 30), st.integers(0, 30), st.integers(1, 30))
def test_the_unpaired_test_is_fishers(a, a_failures, b, b_failures):
    size_a, size_b = a + a_failures, b + b_failures
    ways = [math.comb(size_a, k) * math.comb(size_b, a + b - k) for k in range(a + b + 1)]
    exact = sum(count for count in ways if count <= ways[a]) / sum(ways)
    assert unpaired_p_value(a, size_a, b, size_b) == pytest.approx(exact)


def test_a_p_value_of_exactly_the_level_is_inconclusive():
    found = compare(score([0] * 12), score([1, 1, 0, 0], seed=12345))
    assert (found.paired, found.p_value, found.verdict) == (False, 0.05, "inconclusive")


@given(st.lists(st.booleans(), min_size=1, max_size=50))
def test_a_rate_is_read_back_from_its_fields(flags):
    rate = Rate.of(flags)
    assert Rate.read(rate_fields(success=rate), "success") == rate
    assert Rate.from_share(rate.value, len(flags)) == rate


@given(st.integers(0, 500), st.integers(1, 500))
def test_wilson_intervals_hold_the_rate_and_mirror(count, others):
    low, high = wilson_interval(count, count + others)
    assert 0 <= low <= count / (count + others) <= high <= 1
    assert wilson_interval(others, count + others) == pytest.approx((1 - high, 1 - low))


def test_results_of_different_lengths_are_paired_on_the_scenes_they_share():
    found = compare(score([0] * 6 + [1] * 30), score([1] * 6))
    assert (found.verdict, found.wins, found.gain) == ("better", 6, 1.0)
    assert "so 6 are paired" in found.protocol_differences[0]
