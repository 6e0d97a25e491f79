"""The commands as functions."""

import json
import pickle
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from manual import ROOT, blocks
from reaching import write_base

import oneiro as api
from oneiro import OneiroError
from oneiro.api import results
from oneiro.evaluation.audits.cross_validation import LatentAudit
from oneiro.evaluation.audits.findings import Audit
from oneiro.evaluation.model_based.video import Ranking
from oneiro.evaluation.results import Evaluation

pytestmark = pytest.mark.usefixtures("reach")


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def undeclared(result):
    return set(result) - set(type(result).__annotations__)


def collect(**options):
    return api.collect("reach", **{"policy": "expert", "out": "data", "workers": 1} | options)


def test_a_command_neither_takes_nor_changes_the_programs_torch_state():
    collect(episodes=2, frames="png")
    before = torch.get_rng_state()
    with torch.inference_mode():
        api.fit_policy("data", out="policy", steps=1, workers=1, device=torch.device("cpu"))
    assert torch.equal(torch.get_rng_state(), before)
    with pytest.raises(OneiroError, match="at least one dataset"):
        api.fit_policy(out="other", init="policy")


def test_a_result_has_the_fields_that_json_prints(oneiro):
    result = collect(out=Path("data"), episodes=np.int64(2), cameras="top", frames="png")
    flags = "--episodes", 2, "--cameras", "top", "--frames", "png", "--workers", 1, "--overwrite"
    printed = oneiro("collect", "reach", "--policy", "expert", "--out", "data", *flags)
    assert result.to_json() == printed == {name: getattr(result, name) for name in printed}
    assert set(printed) == set(api.CollectResult.__annotations__)
    assert pickle.loads(pickle.dumps(result)) == result
    with pytest.raises(AttributeError, match="sucess"):
        _ = result.sucess


@pytest.mark.parametrize(
    ("result", "records"),
    [
        (results.AuditResult, (Audit, LatentAudit)),
        (results.EvaluationResult, (Evaluation, Ranking)),
    ],
)
def test_a_result_declares_the_fields_of_its_records(result, records):
    fields = {name for record in records for name in record.__dataclass_fields__}
    assert set(result.__annotations__) == fields | {"format", "format_version"}


def test_saved_evaluations_are_compared(oneiro):
    for policy in ("random", "expert"):
        result = api.evaluate(
            ["reach"], policy=policy, out=policy + "-result", episodes=12, videos=0, workers=1
        )
        assert result.verdict is None
    result = api.compare("random-result", Path("expert-result"))
    assert result.success > result.baseline.success == result["baseline"]["success"]
    assert json.loads(json.dumps(result.to_json())) == oneiro(
        "compare", "random-result", "expert-result"
    )


def test_datasets_are_given_one_by_one_in_a_list_or_by_keyword(dots):
    small = {"steps": 1, "batch": 2, "workers": 1, "out": "policy", "overwrite": True}
    fitted = api.fit_policy([dots], **small)
    assert not undeclared(fitted)
    assert fitted.episodes == api.fit_policy(datasets=dots, **small).episodes > 0
    with pytest.raises(OneiroError, match="nowhere is not a LeRobot dataset"):
        api.fit_policy(dots, "nowhere", **small)


MISTAKES = {
    "Did you mean 'episodes'": lambda: collect(episdes=3),
    "Did you mean 'resume'": lambda: api.train(out="run", resum=True),
    "unknown key 'grpo.rat'": lambda: api.train(out="run", grpo={"rat": 1}),
    "'episodes' is 'many', but must be a whole number": lambda: collect(episodes="many"),
    "'resume' is 'yes', but must be true or false": lambda: collect(resume="yes"),
    "'out' is None, but must be a path": lambda: collect(out=None),
    "'datasets' is 3": lambda: api.fit_world(3, out="world"),
    "'kind' is 'audio'": lambda: api.fit_world("data", out="world", kind="audio"),
    "--minutes is not a flag": lambda: api.fit_world("data", out="w", kind="latent", minutes=1),
    "grpo.rate is -1": lambda: api.train(out="run", **{"grpo.rate": -1}),
    "episodes is 0": lambda: api.evaluate("reach", policy="expert", episodes=0),
    "not both": lambda: collect(resume=True, overwrite=True),
    "budget is 0": lambda: api.improve(env="reach", policy="base", out="run", budget=0),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_bad_argument_is_named_and_leaves_nothing(message, tmp_path):
    with pytest.raises(OneiroError) as refusal:
        MISTAKES[message]()
    assert message in str(refusal.value)
    assert list(tmp_path.iterdir()) == []


def test_only_the_calling_program_names_code_to_import():
    Path("recipe.toml").write_text('[protocol]\nenv = "absent_module:make"')
    with pytest.raises(OneiroError, match="only the command line"):
        api.evaluate(policy="random", recipe="recipe.toml")
    with pytest.raises(OneiroError, match="No module named"):
        api.evaluate("absent_module:make", policy="random", recipe="recipe.toml")


def test_improve_takes_any_table_as_flags_or_as_a_dict(oneiro, tiny_encoder):
    given = {"env": "reach/open", "policy": write_base(Path("base")), "encoder": tiny_encoder}
    tables = {"residual": {"train": {"iterations": 7}}, "eval": {"episodes": 20}}
    plan = api.improve(out="run", dry_run=True, **given, **tables)
    assert (plan.settings.residual.train.iterations, plan.measured_episodes) == (7, 40)
    assert not undeclared(plan)
    flags = [f"--{name}={value}" for name, value in given.items()]
    flags += "--residual.train.iterations", 7, "--eval.episodes", 20
    assert oneiro("improve", "--out", "run", "--dry-run", *flags) == plan.to_json()


@pytest.mark.slow
def test_the_manuals_program_runs(starter):
    pytest.importorskip("mujoco", reason="needs the MuJoCo simulator")
    (program,) = (block for block in blocks("python.md", "python") if "oneiro.train(" in block)
    Path("demo").symlink_to(starter)
    names = {}
    exec(
        program.replace("=300", "=2, workers=1").replace("=100", '=1, eval={"episodes": 4}'), names
    )
    assert (names["trained"].iterations, names["measured"].baseline.episodes) == (1, 2)
    assert not undeclared(names["trained"])


@pytest.mark.slow
def test_a_script_without_a_main_guard_runs_once():
    pytest.importorskip("mujoco", reason="needs the MuJoCo simulator")
    Path("script.py").write_text(
        "import oneiro\nprint('began', flush=True)\n"
        "result = oneiro.collect('tabletop', policy='expert', out='d', episodes=2, workers=2)\n"
        "print(result.episodes)"
    )
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert done.stdout.split() == ["began", "2"], done.stderr


@pytest.mark.slow
def test_the_example_runs_the_whole_loop(tiny_encoder, monkeypatch):
    small = "--episodes", 20, "--steps", 3, "--encoder", tiny_encoder, "--workers", 1
    words = "example", "reach", write_base(Path("base")), *small
    monkeypatch.setattr(sys, "argv", list(map(str, words)))
    names = runpy.run_path(str(ROOT / "examples/whole_loop.py"))
    assert (names["audit"].episodes, names["trained"].iterations) == (20, 3)
    assert names["measured"].verdict == "inconclusive"
    assert not Path("runs/loop/policy").exists()
    names["exported"] = api.export(names["trained"].run, out="exported")
    assert api.load_policy(names["exported"].policy).chunk == 2
    for name in ("recorded", "fitted", "audit", "trained", "measured", "exported"):
        assert not undeclared(names[name]), name
