"""A recipe's [selection], and the benchmark that compares such a run with cloning."""

from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest
from places import ROOT
from reaching import write_recipe

from oneiro.core.files import fingerprint
from oneiro.data.dataset import Dataset
from oneiro.pipeline import bootstrap

pytestmark = pytest.mark.usefixtures("reach")

TABLES = """
[demonstrations]
episodes = 2
[baseline]
steps = 1
size = { chunk = 2 }
[selection]
episodes = 5
clones = 4
[final]
episodes = 10
videos = 0
"""


@pytest.fixture
def recipe(tiny_encoder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = write_recipe(Path("recipe.toml"), budget=84)
    head = f'env = "reach/open"\nrounds = 1\nencoder = "{tiny_encoder}"\n'
    path.write_text(head + path.read_text() + TABLES)
    return path


def measuring(monkeypatch, *rates):
    """Makes the clones' validation give these rates in turn."""
    read = bootstrap.read_evaluation
    monkeypatch.setattr(
        bootstrap,
        "read_evaluation",
        lambda folder: replace(read(folder), success=rates[int(folder.parent.name) - 1]),
    )


@pytest.mark.slow
def test_the_first_clone_in_range_is_the_baseline(oneiro, recipe, monkeypatch, capsys):
    measuring(monkeypatch, 0.2, 0.8, 0.4)
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import_module("libero_gain").main(
        out=Path("runs"), envs=("reach/open",), seeds=(0,), recipe=str(recipe), workers=1
    )
    assert "| reach/open | 0 | 2 | too few episodes |" in capsys.readouterr().out

    run = Path("runs/reach-open-0")
    clones = [run / f"rounds/clones/{number}" for number in (1, 2, 3)]
    assert [len(Dataset(clone / "demonstrations").entries) for clone in clones] == [2, 3, 2]
    assert fingerprint(run / "rounds/baseline") == fingerprint(clones[2] / "policy")
    assert oneiro("inspect", run / "rounds/1/world")["episodes"] == 14 + 2
    found = oneiro("improve", recipe, "--out", run, "--resume", "--workers", 1)
    assert found["real_episodes"] == (2 + 3 + 2) + 3 * 5 + 14 + 2 * 8


@pytest.mark.slow
def test_no_clone_in_range_stops_the_run(oneiro, recipe, monkeypatch):
    measuring(monkeypatch, 0.8, 1.0, 0.8, 0.0)
    message = oneiro.refuses("improve", recipe, "--out", "run", "--workers", 1)
    assert "80%, 100%, 80%, 0%" in message
    assert "lower --budget" in message
    assert not Path("run/rounds/1").exists()
    assert oneiro("inspect", "run")["real_episodes"] == (2 + 1 + 1 + 1) + 4 * 5


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("clones = 4", "success = [0.6, 0.3]", "two rates in order"),
        ("[eval]", "[eval]\nchunk = 3", "eval.chunk is 3, but the residual runs 2 actions"),
        ("[final]", "[final]\nchunk = 3", "final.chunk is 3"),
        ("clones = 4", "clones = 5", "budget is 84"),
    ],
)
def test_a_mistake_is_refused_before_any_episode(oneiro, recipe, old, new, cause):
    recipe.write_text(recipe.read_text().replace(old, new))
    assert cause in oneiro.refuses("improve", recipe, "--out", "run")
