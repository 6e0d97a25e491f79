"""Suites, several envs, and episodes that share an init state."""

import json
from collections import Counter
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scenes import DOT_ENV, DotSimulator

from oneiro.cli.scores import describe_scores
from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Scene
from oneiro.envs.kind import Task
from oneiro.envs.scenes import init_state_of, simulator_seed, task_of
from oneiro.evaluation import statistics
from oneiro.evaluation.comparison.verdict import compare
from oneiro.evaluation.rates import Rate
from oneiro.evaluation.real.evaluate import evaluate
from oneiro.evaluation.results import Protocol, Score, read_evaluation
from oneiro.evaluation.settings import EvalSettings
from oneiro.evaluation.tally import tally
from oneiro.rollout.collect import collect
from oneiro.rollout.settings import CollectSettings

# The dot succeeds on step 12 of even scenes, which the short task does not reach.
SUITE = replace(
    DOT_ENV, name="suite", tasks=(Task("suite/long", 20, 2), Task("suite/short", 10, 2))
)


def score(outcomes, clusters=None, seed=0):
    fields = tally(np.array(outcomes, bool), np.zeros((len(outcomes), 0), bool), (), clusters)
    return Score(policy="", fingerprint="", protocol=Protocol("", seed, 1, 1, 0, (), {}), **fields)


@given(st.integers(0, 2**32 - 1), st.integers(1, 12), st.integers(1, 9))
def test_a_full_round_plays_every_init_state_of_every_task_once(seed, tasks, states):
    scenes = [Scene(seed, number) for number in range(tasks * states)]
    played = [(task_of(s, tasks), init_state_of(s, tasks, states)) for s in scenes]
    assert sorted(played) == list(product(range(tasks), range(states)))
    assert len(set(map(simulator_seed, scenes))) == len(scenes)
    assert (simulator_seed(scenes[0]), played[0][1]) == (seed, seed % states)


def test_holding_out_every_tenth_scene_holds_out_no_whole_task():
    assert Counter(task_of(Scene(0, n), 10) for n in range(9, 100, 10)) == Counter(range(10))


@given(st.lists(st.integers(-4, 4), min_size=1, max_size=8))
def test_the_clustered_test_counts_sign_flips(gains):
    sums = [abs(np.dot(signs, gains)) for signs in product((1, -1), repeat=len(gains))]
    expected = np.mean(np.array(sums) >= abs(sum(gains)))
    assert statistics.clustered_p_value(np.array(gains)) == pytest.approx(expected)


@given(st.integers(0, 300), st.integers(0, 300))
def test_with_one_episode_to_a_cluster_it_is_mcnemars(wins, losses):
    found = statistics.clustered_p_value(np.array([1] * wins + [-1] * losses + [0]))
    assert found == pytest.approx(statistics.paired_p_value(wins, losses))


@pytest.mark.parametrize("seed", [0, 1], ids=["paired", "unpaired"])
def test_repeating_init_states_cannot_buy_a_verdict(seed):
    before, after = [0, 0, 0, 0, 0, 1] * 20, [1, 1, 1, 0, 0, 1] * 20
    clusters = list(range(6)) * 20
    assert compare(score(before), score(after, seed=seed)).verdict == "better"
    found = compare(score(before, clusters), score(after, clusters, seed))
    assert (found.verdict, found.clusters, found.episodes_to_settle) == ("inconclusive", 6, None)
    assert score(after, clusters).success_interval == pytest.approx(
        score(after[:6]).success_interval
    )


@pytest.mark.parametrize("alike", [0.2, 2, 200])
def test_clustered_intervals_cover_the_true_rate(alike):
    """Each of 15 init states has its own rate near 0.6; the lower `alike`, the more they vary."""
    random, clusters = np.random.default_rng(0), np.arange(150) % 15
    covered = Counter()
    for _ in range(400):
        flags = random.random(150) < random.beta(0.6 * alike, 0.4 * alike, 15)[clusters]
        for name, known in (("clustered", clusters), ("naive", None)):
            _, low, high = Rate.of(flags, known)
            covered[name] += (low <= 0.6 <= high) / 400
    assert 0.92 < covered["clustered"] < 0.99
    assert alike == 200 or covered["naive"] < 0.8


def test_envs_are_pooled_with_results_for_each_task(tmp_path):
    settings = EvalSettings(policy="expert", baseline="expert", episodes=8, seed=0, videos=2)
    found = evaluate([SUITE, DOT_ENV], settings, tmp_path / "both")
    assert found.outcomes == (1, 0, 0, 0) * 2 + (1, 0) * 4
    assert found.clusters == (0, 1, 2, 3) * 2 + tuple(range(4, 12))
    assert {name: part.success for name, part in found.envs.items()} == {"suite": 0.25, "dots": 0.5}
    assert {n: (t.episodes, t.success) for n, t in found.tasks.items()} == {
        "suite/long": (4, 0.5),
        "suite/short": (4, 0),
    }
    assert (found.protocol.env, found.comparison.clusters) == ("suite + dots", 12)
    assert read_evaluation(tmp_path / "both") == found
    assert "suite/short" in describe_scores(json.loads(json.dumps(found.to_json())))

    fewer = evaluate([SUITE, DOT_ENV], replace(settings, episodes=3, baseline=None), None)
    paired = compare(fewer, found)  # Scene by scene, in each env.
    assert (paired.paired, paired.wins, paired.losses) == (True, 0, 0)
    assert "multiple of 2" in fewer.warnings[0]
    assert evaluate(SUITE, replace(settings, max_steps=16), None).success == 0.5


def test_envs_that_cannot_be_pooled_are_refused():
    other = replace(SUITE, spec=replace(SUITE.spec, fps=20))
    for kinds, message in (
        ([SUITE, SUITE], "named twice"),
        ([DOT_ENV, other], "Evaluate them apart"),
    ):
        with pytest.raises(OneiroError, match=message):
            evaluate(kinds, EvalSettings(policy="expert"), None)
    with pytest.raises(OneiroError, match="suite has no scripted expert"):
        evaluate([DOT_ENV, replace(SUITE, has_expert=False)], EvalSettings(policy="expert"), None)


def test_collecting_takes_the_training_layouts_and_each_tasks_horizon(tmp_path):
    class Fresh(DotSimulator):
        def reset(self, scene):
            return f"{super().reset(scene)}, afresh"

    kind = replace(SUITE, for_training=lambda: replace(SUITE, make_simulator=Fresh))
    dataset = collect(kind, CollectSettings(policy="expert", episodes=4, frames="png"), tmp_path)
    assert [entry.length for entry in dataset.entries] == [16, 10, 10, 20]
    assert dataset.tasks == ("push the dot, afresh",)
