"""Several tasks in one scene: the success head, the audit, the scores and promotion."""

import json
import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scenes import (
    DOT_ENV,
    SPEC,
    TINY_SIZES,
    DotSimulator,
    dot_episode,
    make_policy,
    picture,
    spoil,
    stored,
    write_dataset,
)

from oneiro.algorithms.fitting.rivals import find_rivals, separation
from oneiro.cli.scores import describe_scores
from oneiro.data.instructions import one_wording
from oneiro.evaluation.audits.evidence import stored_audit
from oneiro.evaluation.comparison.promotion import decide
from oneiro.evaluation.comparison.verdict import with_verdict
from oneiro.evaluation.real.evaluate import evaluate
from oneiro.evaluation.results import Protocol, Score
from oneiro.evaluation.settings import EvalSettings
from oneiro.evaluation.statistics import chance_of_at_least
from oneiro.evaluation.tally import split_rates, tally, task_fields
from oneiro.world_model.video.loading import load_world

LEFT, RIGHT = (f"push the white dot to the {side} edge of the table" for side in ("left", "right"))
ALSO_LEFT = LEFT.replace("push", "shove")
GOALS = {LEFT: 0, ALSO_LEFT: 0, RIGHT: 3}
PLAIN = replace(SPEC, state=(), cost_channels=())


def task_episode(number, task, succeeds):
    """The dot leaves column 1 for its goal, or stays. No episode does another's task."""
    random, steps = np.random.default_rng(number), np.arange(16)
    push_at, goal = random.integers(2, 6), GOALS[task] if succeeds else 1
    columns = np.where(steps > push_at, goal, 1)
    frames = np.array([[picture(column, view) for view in (0, 1)] for column in columns])
    pushes = (steps == push_at) * (goal - 1) / 2 + random.normal(0, 0.01, 16)
    return replace(
        dot_episode(number, 16), instruction=task, success=(steps >= 12) & succeeds,
        frames=np.clip(frames + random.normal(0, 3, frames.shape), 0, 255).astype(np.uint8),
        actions=np.stack([pushes, 0 * pushes], axis=1).astype(np.float32),
        states=np.zeros((16, 0), np.float32), violations=np.zeros((16, 0), bool),
    )  # fmt: skip


def task_episodes(tasks, count, first=0):
    return [
        task_episode(first + n, tasks[n % len(tasks)], n // len(tasks) % 3 > 0)
        for n in range(count)
    ]


@pytest.fixture(scope="module")
def fitted(oneiro, tmp_path_factory):
    folder, tasks = tmp_path_factory.mktemp("tasks"), list(GOALS)
    write_dataset(folder / "seen", task_episodes(tasks, 72), spec=PLAIN)
    write_dataset(folder / "fresh", task_episodes(tasks, 54, first=100), spec=PLAIN)
    oneiro(
        "fit", "world", folder / "seen", "--out", folder / "world", *TINY_SIZES, "--videos", 0,
        "--codec-fit.steps", 80, "--codec-fit.batch", 64, "--dynamics-fit.steps", 400,
        "--dynamics-fit.batch", 128, "--head-fit.steps", 500, "--head-fit.batch", 256,
        "--head-fit.rate", 0.02,
    )  # fmt: skip
    oneiro("keyframes", folder / "seen", "--out", folder / "world/starts", "--keyframes", 0)
    return folder


@pytest.mark.slow
def test_one_word_tells_tasks_apart_and_two_wordings_of_one_are_both_paid(oneiro, fitted, tmp_path):
    world = shutil.copytree(fitted / "world", tmp_path / "world")
    line = "audit", world, fitted / "fresh", "--workers", 1
    same = "--same-task", f"{LEFT.upper()}|{ALSO_LEFT}."
    found = oneiro(*line, *same)
    assert found["wrong_task_success"] == found["missed_success"] == found["false_success"] == 0
    assert "--same-task" not in str(found["reasons"])
    counts = {name: (t["successes"], t["other_successes"]) for name, t in found["tasks"].items()}
    assert counts == {LEFT: (24, 12), RIGHT: (12, 24)}

    found = oneiro(*line)
    assert found["failed"]
    assert found["tasks"][RIGHT]["wrong_task_success"] == 0
    assert any(
        all(part in r for part in ("--same-task", LEFT, ALSO_LEFT)) for r in found["reasons"]
    )
    assert RIGHT in oneiro.refuses(*line, "--same-task", f"{LEFT}|wipe the table")

    spoil(world / "head.safetensors", lambda name, t: 0 * t + 99 if name == "logits.2.bias" else t)
    assert oneiro.call(*line, *same) == 0
    assert "It rewards 100% of 36 real successes under another task's" in oneiro.out
    assert "rewarded for another task" in oneiro.out


@pytest.mark.slow
def test_an_imagined_score_has_every_task_even_where_they_take_turns(oneiro, fitted, tmp_path):
    dataset = write_dataset(tmp_path / "turns", task_episodes([LEFT, RIGHT], 8), spec=PLAIN)
    oneiro("keyframes", dataset, "--out", tmp_path / "starts", "--keyframes", 0)
    make_policy().save(tmp_path / "policy")
    line = "eval", "--world", fitted / "world", "--policy", tmp_path / "policy", "--episodes", 4
    (score,) = oneiro(*line, "--starts", tmp_path / "starts")["ranking"]
    assert {name: t["episodes"] for name, t in score["imagined_tasks"].items()} == {
        LEFT: 2,
        RIGHT: 2,
    }
    assert (oneiro.call(*line), oneiro.out.count("edge of the table")) == (0, 3)


def test_only_tasks_with_names_and_enough_successes_have_rivals(dot_world):
    world = load_world(dot_world, torch.device("cpu"), torch.float32)
    episodes = task_episodes([LEFT], 12)
    retyped = [replace(e, instruction=f"{LEFT.title()}!") for e in task_episodes([RIGHT], 12)]
    nameless = [replace(episode, instruction="") for episode in retyped]
    for others in ([], retyped, nameless):
        assert find_rivals(stored(world, episodes + others)) is None
    store = stored(world, episodes + task_episodes([RIGHT], 3))
    texts, has_rival = find_rivals(store).draw(store.text[[0, -1]])
    assert has_rival.tolist() == [True, False]
    assert torch.equal(texts[0], store.text[-1])


def test_separation_is_a_half_for_like_sets_and_one_for_unlike():
    sets = torch.randn(40, 2, 30, 6, generator=torch.Generator().manual_seed(0))
    assert 0.4 < np.mean([separation(*pair) for pair in sets]) < 0.55
    assert max(separation(*pair) for pair in sets) < 0.75
    assert min(separation(first[:6], second + 3) for first, second in sets) == 1
    assert separation(torch.ones(5, 3), torch.ones(9, 3)) < 0.75


@given(st.integers(0, 30), st.integers(0, 30), st.floats(0.01, 0.99))
def test_the_binomial_tail(count, more, rate):
    size = count + more
    below = sum(math.comb(size, k) * rate**k * (1 - rate) ** (size - k) for k in range(count))
    assert chance_of_at_least(count, size, rate) == pytest.approx(1 - below, abs=1e-9)


def test_wordings_are_joined_through_one_another():
    assert one_wording(["a", "B.", "b", "c", "d"], ["c|b", "A|c"]) == ["a"] * 4 + ["d"]


class TwoTasks(DotSimulator):
    def reset(self, scene):
        super().reset(scene)
        return ("<b>even</b>", "odd")[scene.number % 2]


def test_eval_gives_each_instruction_of_an_env_that_names_no_tasks(oneiro, tmp_path):
    settings = EvalSettings(policy="expert", baseline="expert", episodes=6, videos=0)
    found = evaluate(replace(DOT_ENV, make_simulator=TwoTasks), settings, tmp_path / "new")
    assert {name: task.success for name, task in found.tasks.items()} == {
        "<b>even</b>": 1,
        "odd": 0,
    }
    assert "inconclusive" in describe_scores(found.to_json()).split("\nodd")[1].splitlines()[0]
    assert evaluate(DOT_ENV, settings, None).tasks is None

    old = {key: value for key, value in found.to_json().items() if not key.startswith("task_")}
    (tmp_path / "old.json").write_text(json.dumps(old))
    assert "task_comparisons" not in oneiro("compare", tmp_path / "old.json", tmp_path / "new")
    assert len(oneiro("compare", tmp_path / "new", tmp_path / "new")["task_comparisons"]) == 2


def test_an_audit_from_before_tasks_still_opens(starter, tmp_path):
    world = shutil.copytree(starter / "world", tmp_path / "world")
    audit = json.loads((world / "audit.json").read_text())
    old = {key: value for key, value in audit.items() if "task" not in key}
    assert old != audit
    (world / "audit.json").write_text(json.dumps(old))
    assert stored_audit(world).tasks == {}


def two_task_score(first, second):
    success, labels = np.arange(100) % 50 < np.repeat([first, second], 50), [*"a" * 50, *"b" * 50]
    clean = np.zeros((100, 0), bool)
    tasks = task_fields(split_rates(labels, "ab", success, clean, ()), labels)
    protocol = Protocol("", 0, 1, 1, 0, (), {})
    return Score(policy="", fingerprint="", protocol=protocol, **tally(success, clean, ()), **tasks)


def test_a_policy_that_is_measurably_worse_at_one_task_is_never_promoted():
    before = two_task_score(5, 30)
    lopsided = with_verdict(two_task_score(50, 23), before)
    promoted, reason = decide(lopsided, 1)
    assert (lopsided.verdict, promoted) == ("better", False)
    assert "measurably worse at 'b', by 14 points" in reason
    assert decide(with_verdict(two_task_score(50, 24), before), 1)[
        0
    ]  # p = 0.031, in one of two tries
