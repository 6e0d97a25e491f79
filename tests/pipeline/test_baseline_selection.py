"""A recipe's [selection], and the benchmark that compares such a run with cloning."""

from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest
from places import ROOT
from reaching import write_recipe

from oneiro.core.errors import OneiroError
from oneiro.core.files import fingerprint, read_json
from oneiro.evaluation.rounds import Clone
from oneiro.pipeline import bootstrap
from oneiro.pipeline.selection import nearest_clone, next_clone
from oneiro.pipeline.settings import SelectionSettings

pytestmark = pytest.mark.usefixtures("reach")

TABLES = """
[demonstrations]
episodes = 2
[baseline]
steps = 4
size = { chunk = 2 }
[selection]
episodes = 12
clones = 4
[final]
episodes = 10
videos = 0
"""


@pytest.fixture
def recipe(tiny_encoder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = write_recipe(Path("recipe.toml"), budget=103)
    head = f'env = "reach/open"\nrounds = 1\nencoder = "{tiny_encoder}"\n'
    path.write_text(head + path.read_text() + TABLES)
    return path


def measuring(monkeypatch, *rates):
    """Makes the clones' validation give these rates in turn, or raise these errors."""
    evaluate = bootstrap.evaluate_in

    def measured(env, settings, out, context):
        if isinstance(rate := rates[int(out.parent.name) - 1], BaseException):
            raise rate
        return replace(evaluate(env, settings, out, context), success=rate)

    monkeypatch.setattr(bootstrap, "evaluate_in", measured)


def tried(run):
    clones = read_json(run / "rounds/clones/selection.json")["clones"]
    return [(one["demonstrations"], one["steps"], one["episodes"]) for one in clones]


@pytest.mark.slow
def test_the_first_clone_in_range_is_the_baseline(oneiro, recipe, monkeypatch, capsys):
    measuring(monkeypatch, 0.0, 1.0, 0.5)
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import_module("libero_gain").main(
        out=Path("runs"), envs=("reach/open",), seeds=(0,), recipe=str(recipe), workers=1
    )
    assert "| reach/open | 0 | 3 | too few episodes |" in capsys.readouterr().out

    run = Path("runs/reach-open-0")
    assert tried(run) == [(2, 4, 10), (3, 8, 10), (3, 6, 12)]
    assert fingerprint(run / "rounds/baseline") == fingerprint(run / "rounds/clones/3/policy")
    assert oneiro("inspect", run / "rounds/1/world")["episodes"] == 14 + 3
    found = oneiro("improve", recipe, "--out", run, "--resume", "--workers", 1)
    assert found["real_episodes"] == 3 + (10 + 10 + 12) + 14 + 2 * 8


@pytest.mark.slow
def test_no_clone_in_range_stops_the_run_even_if_it_was_resumed(oneiro, recipe, monkeypatch):
    command = "improve", recipe, "--out", "run", "--workers", 1, "--resume"
    with monkeypatch.context() as patch:
        measuring(patch, 0.0, OneiroError("The simulator broke."))
        assert "broke" in oneiro.refuses(*command)
    measuring(monkeypatch, 0.5, 0.0, 1.0, 1.0)  # The first is not measured again.
    message = oneiro.refuses(*command)
    assert "0%, 0%, 100%, 100%" in message
    assert "lower --budget" in message
    assert not Path("run/rounds/1").exists()
    assert tried(Path("run")) == [(2, 4, 10), (3, 8, 10), (4, 16, 10), (4, 11, 10)]
    assert oneiro("inspect", "run")["real_episodes"] == 4 + 4 * 10


@pytest.mark.parametrize("middle", [15, 60, 200, 900, 3000])
def test_bisection_finds_a_clone_in_range_wherever_success_rises(middle):
    settings, clones, count, steps = SelectionSettings(), [], 2, 200
    while not settings.accepts(rate := 1 / (1 + (middle / steps) ** 4)):
        clones.append(Clone(count, steps, rate, 50))
        assert len(clones) < settings.clones
        count, steps = next_clone(clones, settings.success[1])
    assert 0.8 * middle <= steps <= 1.11 * middle


@pytest.mark.parametrize(
    ("rates", "taken"),
    [((0.66, 0.2, 0.58), 3), ((0.66, 0.28, 0.78), 2), ((0.7, 0.1), 1), ((0.72, 0.18), None)],
)
def test_the_nearest_clone_is_taken_unless_it_is_far_from_the_range(rates, taken):
    clones = [Clone(2, 200, rate, 50) for rate in rates]
    assert nearest_clone(clones, SelectionSettings()) == taken


def test_no_clone_is_made_twice():
    assert next_clone([Clone(2, 121, 0.1, 50), Clone(2, 122, 0.8, 50)], 0.6) == (2, 123)


def test_a_clone_with_nothing_to_learn_is_followed_by_one_more_demonstration():
    assert next_clone([Clone(2, 200, None, 0)], 0.6) == (3, 200)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("clones = 4", "success = [0.6, 0.3]", "two rates in order"),
        ("[eval]", "[eval]\nchunk = 3", "eval.chunk is 3, but the residual runs 2 actions"),
        ("[final]", "[final]\nchunk = 3", "final.chunk is 3"),
        ("clones = 4", "clones = 5", "budget is 103"),
    ],
)
def test_a_mistake_is_refused_before_any_episode(oneiro, recipe, old, new, cause):
    recipe.write_text(recipe.read_text().replace(old, new))
    assert cause in oneiro.refuses("improve", recipe, "--out", "run")
