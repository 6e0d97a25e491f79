"""The examples that add an algorithm and a stage."""

import json
import runpy
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from places import ROOT
from reaching import write_base

from oneiro.algorithms.residual.registry import ALGORITHMS
from oneiro.pipeline.residual import stages
from oneiro.runs.folder import RunFolder

EXAMPLES = ROOT / "examples/extending"
RECIPE = """
budget = 76
rounds = 1
eval = { episodes = 8, videos = 0 }
residual.fit = { steps = 100, critic_steps = 25, batch = 32 }
[residual.train]
algorithm = "rwr"
options = { samples = 4 }
iterations = 100
batch = 32
learning_rate = 2e-3
"""


@pytest.fixture
def improve(reach, tiny_encoder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(stages, "STAGES", list(stages.STAGES))
    monkeypatch.setattr("oneiro.pipeline.loop.write_rounds_report", lambda _: None)
    # So few episodes may fail the audit by chance.
    monkeypatch.setattr("oneiro.algorithms.residual.train._require_usable", lambda *_: None)
    torch.manual_seed(0)  # The base policy's fingerprint chooses the scenes.
    write_base(Path("base"))
    Path("recipe.toml").write_text(RECIPE)
    with patch.dict(ALGORITHMS):
        for name in ("algorithm.py", "stage.py"):
            runpy.run_path(str(EXAMPLES / name))
        given = "--env", "reach/open", "--policy", "base", "--encoder", tiny_encoder
        yield "improve", "recipe.toml", *given, "--out", "run", "--workers", 1


@pytest.mark.slow
def test_a_round_runs_the_added_stage_and_learns_by_the_added_algorithm(oneiro, improve):
    (result,) = oneiro(*improve)["rounds"]
    successes = round(result["exploring"]["success"] * result["recorded_episodes"])
    counted = json.loads(Path("run/rounds/1/extras/successes.json").read_text())
    assert counted == {"reach the dot": successes}
    assert f"Only {successes} of the round's episodes" in result["warnings"][0]
    first, *_, last = RunFolder(Path("run/rounds/1/train")).read_metrics()
    assert last["imagined/success"] > first["imagined/success"] + 0.02

    briefly = "train", "--world", "run/rounds/1/world", "--iterations", 2, "--batch", 8
    weights = []
    for name in ("rwr", "actor_critic"):
        oneiro(*briefly, "--out", name, "--algorithm", name)
        weights.append(Path(name, "policy/model.safetensors").read_bytes())
    assert weights[0] != weights[1]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"rwr"', '"ppo"', "must be one of ['actor_critic', 'rwr']"),
        ("samples = 4", "sample = 4", "Did you mean 'samples'?"),
        ("samples = 4", "samples = 0", "samples is 0"),
        ('"rwr"', '"actor_critic"', "takes no options"),
    ],
)
def test_a_bad_choice_is_refused_before_any_episode(oneiro, improve, old, new, message):
    Path("recipe.toml").write_text(RECIPE.replace(old, new))
    assert message in oneiro.refuses(*improve)
    assert not Path("run").exists()
