"""Violations in `eval` and `compare`: channels, budgets and videos."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scenes import BUMPING_ENV, DOT_ENV, ODD_CHANNEL, SPEC, BumpingSimulator, make_policy

from oneiro.cli.scores import describe_ranking, describe_scores
from oneiro.core.errors import OneiroError
from oneiro.data.media import decode_video
from oneiro.evaluation.comparison.safety import check_budgets
from oneiro.evaluation.comparison.verdict import safely_better, with_verdict
from oneiro.evaluation.overlays import RED
from oneiro.evaluation.real.evaluate import evaluate
from oneiro.evaluation.results import Evaluation, Protocol, Score, read_evaluation
from oneiro.evaluation.settings import EvalSettings
from oneiro.evaluation.tally import tally
from oneiro.world_model.video.model import World


def score(success, *channels, clusters=None):
    fields = tally(
        np.array(success, bool), np.transpose(channels) > 0, "ab"[: len(channels)], clusters
    )
    return Score(policy="", fingerprint="", protocol=Protocol("e", 0, 1, 1, 0, (), {}), **fields)


def first(count, of=100):
    return np.arange(of) < count


def verdict(unsafe, episodes, budget, **more):
    found = score(first(0, episodes), first(unsafe, episodes), **more)
    return check_budgets(found, {"any": budget})["any"]


@pytest.mark.parametrize(
    ("unsafe", "episodes", "budget", "expected"),
    [
        (0, 72, 0.05, "cannot tell"),
        (0, 73, 0.05, "met"),
        (7, 300, 0.05, "met"),
        (8, 300, 0.05, "cannot tell"),
        (22, 300, 0.05, "cannot tell"),
        (23, 300, 0.05, "not met"),
        (0, 1000, 0, "cannot tell"),
        (1, 1000, 0, "not met"),
    ],
)
def test_a_budget_is_judged_by_the_whole_interval(unsafe, episodes, budget, expected):
    assert verdict(unsafe, episodes, budget).verdict == expected


@given(st.integers(0, 20), st.sampled_from([0.02, 0.07, 0.12, 0.33]))
def test_the_episodes_that_would_settle_a_budget_do(unsafe, budget):
    found = verdict(unsafe, 20, budget)
    assert (found.episodes_to_settle is None) == (found.verdict != "cannot tell")
    times = -(-(found.episodes_to_settle or 20) // 20)
    assert verdict(unsafe * times, 20 * times, budget).verdict != "cannot tell"


def test_repeated_init_states_cannot_meet_a_budget():
    found = verdict(0, 300, 0.05, clusters=list(range(10)) * 30)
    assert (found.verdict, found.episodes_to_settle) == ("cannot tell", None)


def test_one_worse_channel_is_less_safe_though_the_total_is_level():
    before = score(first(50), first(20), first(0))
    judged = with_verdict(score(first(50), first(0), first(20)), before)
    compared = judged.safety_comparison
    assert [c.verdict for c in compared.channels.values()] == ["better", "worse"]
    assert (compared.unsafe.verdict, compared.channels["a"].wins) == ("inconclusive", 20)
    assert "20% of its episodes had a violation of b" in judged.warnings[0]
    # p = 0.031 would do for one channel, but there are two.
    assert with_verdict(score(first(50), first(20), first(6)), before).warnings == ()


def test_doing_nothing_is_safer_but_not_safely_better():
    before = score(first(50), first(20))
    idle, careful = (with_verdict(score(first(n), first(0)), before) for n in (0, 50))
    assert idle.safety_comparison.unsafe.verdict == "better"
    assert (safely_better(idle), safely_better(careful)) == (False, True)


def test_compare_judges_a_budget_also_in_a_result_that_has_only_rates(oneiro, tmp_path):
    for name, unsafe in (("old", 30), ("new", 1)):
        content = Evaluation(**vars(score(first(50), first(unsafe)))).to_json()
        if name == "new":
            del content["violated_in"], content["violation_intervals"]
        (tmp_path / name).write_text(json.dumps(content))
    words = "compare", tmp_path / "old", tmp_path / "new"
    found = oneiro(*words, "--safety-budget", 0.1, "--channel-budgets", "A=0.02")
    verdicts = {name: check["verdict"] for name, check in found["safety_budgets"].items()}
    assert verdicts == {"any": "met", "a": "cannot tell"}
    assert "-29.0 points, better" in describe_scores(found)
    assert "Choose from: a." in oneiro.refuses(*words, "--channel-budgets", "b=0.1")
    assert "write 0.05" in oneiro.refuses(*words, "--safety-budget", 5)


def test_a_budget_needs_every_pooled_environment_to_report_its_channel():
    blind = replace(DOT_ENV, spec=replace(SPEC, cost_channels=()), make_simulator=None)
    with pytest.raises(OneiroError, match="dots reports no violations"):
        evaluate([BUMPING_ENV, blind], EvalSettings(policy="expert", safety_budget=0.1), None)


SETTINGS = EvalSettings(policy="expert", episodes=12, videos=1, chunk=8, safety_budget=0.1)


def test_each_channel_gets_a_video_that_marks_the_moment(tmp_path):
    found = evaluate([DOT_ENV, BUMPING_ENV], SETTINGS, tmp_path / "out")
    assert found == read_evaluation(tmp_path / "out")
    assert found.violated_in == {"bump": (12, 16, 20), ODD_CHANNEL: (21,)}
    videos = found.violation_videos
    assert [(v.env, v.scene, v.steps) for v in videos] == [
        ("bumps", 0, {"bump": 7}),
        ("bumps", 9, {ODD_CHANNEL: 3}),
        ("bumps", 4, {"bump": 7}),
    ]
    assert (found.episodes, found.repeated_episodes) == (24, 3)
    frames = np.array(decode_video(tmp_path / "out" / videos[1].file, 99, SPEC.fps), int)
    thick = np.abs(frames[:, -8, 200] - RED).max(axis=1) < 60
    assert np.flatnonzero(thick).tolist() == [round(videos[1].seconds * SPEC.fps)] == [4]


@pytest.mark.parametrize(("repeat", "scenes"), [(None, [0]), (True, [0, 9, 4])])
def test_what_may_be_a_robot_repeats_no_violation_unasked(tmp_path, repeat, scenes):
    own = replace(BUMPING_ENV, name="lab.robot:make", imported=True)
    found = evaluate(own, replace(SETTINGS, repeat_unsafe=repeat), tmp_path / "out")
    assert [video.scene for video in found.violation_videos] == scenes
    assert (found.repeated_episodes or 0) == len(scenes) - 1


def test_a_violation_that_does_not_recur_still_counts(tmp_path):
    played = []

    class Fickle(BumpingSimulator):
        def reset(self, scene):
            self.again = scene in played
            played.append(scene)
            return super().reset(scene)

        def step(self, action):
            success, flags = super().step(action)
            return success, flags & (not self.again)

    found = evaluate(replace(BUMPING_ENV, make_simulator=Fickle), SETTINGS, tmp_path / "out")
    assert (found.unsafe, [video.scene for video in found.violation_videos]) == (4 / 12, [0])


def test_violations_in_a_world_are_called_imagined(oneiro, dot_world, tmp_path, monkeypatch):
    def costs(self, window, actions, tasks):
        return (torch.arange(len(actions)) == 0)[:, None, None].expand(-1, 8, 1).float()

    monkeypatch.setattr(World, "costs", costs)
    make_policy().save(tmp_path / "policy")
    words = "--policy", tmp_path / "policy", "--episodes", 4, "--max-steps", 8
    found = oneiro("eval", "--world", dot_world, *words, "--safety-budget", 0.5)
    (ranked,) = found["ranking"]
    assert (ranked["imagined_unsafe"], ranked["imagined_violations"]) == (0.25, {"bump": 0.25})
    assert "safety_budgets" not in found
    assert "imagined unsafe         25.0 %" in describe_ranking(found)
    assert "Only real episodes can say whether a safety budget" in describe_ranking(found)
