"""What the first release stored opens whole, and its unfinished runs resume.

`make_first_release.py` says what each folder is. The tolerances allow for another CPU's rounding.
"""

import json
from importlib.metadata import version
from pathlib import Path

import first_release as stored
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

pytestmark = pytest.mark.slow

DATASETS = "demos", "labelled", "rollouts", "rollouts-unfinished"
RUNS = (
    *("run", "run-unfinished", "safe-run", "openvla_oft-run", "pi05-run"),
    *("rounds", "rounds-unfinished", "coached", "coached-unfinished"),
)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    for package in ("av", "gymnasium", "sentencepiece"):
        pytest.importorskip(package, reason=f"needs {package}")
    return stored.unpack(tmp_path_factory.mktemp("stored"))


@pytest.fixture(autouse=True)
def expected(files, monkeypatch):
    """What the first release said of the files. The tests run in their folder."""
    monkeypatch.chdir(files)
    return read("expected.json")


@pytest.fixture
def resume(oneiro, expected, tmp_path, monkeypatch):
    """Moves to a copy of the files, since resuming changes them."""
    monkeypatch.chdir(stored.unpack(tmp_path))

    def run(name, flags=""):
        line = f"{stored.RESUMABLE[name]} {flags}"
        return oneiro(*line.split(), "--out", f"{name}-unfinished", "--resume", "--workers", 1)

    return run


@pytest.fixture
def same_simulator(expected):
    versions = read("result/result.json")["protocol"]["versions"]
    if any(version(package) != number for package, number in versions.items()):
        pytest.skip(f"real episodes are continued only with the same versions: {versions}")


def read(path):
    return json.loads(Path(path).read_text())


def assert_holds(new, old, where="the result"):
    """Every field of `old` is in `new`, which may have more."""
    if isinstance(old, dict):
        for key, value in old.items():
            assert key in new, f"{where} has no {key}"
            assert_holds(new[key], value, key)
    else:
        assert new == pytest.approx(old), where


def assert_same_weights(folder, other):
    paths = sorted(Path(other).glob("*.safetensors"))
    assert paths
    for path in paths:
        ours, theirs = load_file(Path(folder, path.name)), load_file(path)
        torch.testing.assert_close(ours, theirs, rtol=2e-3, atol=5e-5)  # fp16 has steps of 1e-3.


def actions_of(oneiro, policy, out):
    oneiro(*stored.ACTING.split(), policy, "--out", out, "--workers", 1)
    return np.clip(stored.actions_in(out), -1, 1)  # As the first release recorded them.


@pytest.mark.parametrize("name", [*DATASETS, *stored.POLICIES, *stored.WORLDS, *RUNS])
def test_inspect_says_what_it_said(oneiro, expected, name):
    old = expected["inspect"][name]
    if name in DATASETS:
        del old["held_out"]  # The split is a rule of the program, and is not stored.
    if name == "student":
        assert old["fidelity"].pop("shortfalls")  # A sentence, which may be reworded.
    assert_holds(oneiro("inspect", name), old)


@pytest.mark.parametrize("name", stored.POLICIES)
def test_a_policy_acts_as_it_did(oneiro, expected, name, tmp_path):
    actions = actions_of(oneiro, name, tmp_path / "acted")
    np.testing.assert_allclose(actions, expected["actions"][name], atol=1e-4)


@pytest.mark.parametrize("name", stored.RUNS_WITH_A_POLICY)
def test_a_runs_export_acts_as_its_policy_did(oneiro, expected, name, tmp_path):
    oneiro("export", name, "--out", tmp_path / "exported", "--precision", "fp32")
    actions = actions_of(oneiro, tmp_path / "exported", tmp_path / "acted")
    np.testing.assert_allclose(actions, expected["actions"][name], atol=1e-4)


@pytest.mark.parametrize("name", stored.WORLDS)
def test_a_world_model_imagines_what_it_did(oneiro, expected, name, tmp_path):
    imagined = stored.imagined_in(oneiro, name, tmp_path)
    assert imagined == pytest.approx(expected["imagined"][name], abs=1e-3)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_has_a_report(oneiro, name):
    page = Path(oneiro("report", name)["report"]).read_text("utf-8")
    assert "<q>slide to the right</q>" in page


def test_a_report_shows_the_stored_result(oneiro):
    page = Path(oneiro("report", "run", "--evaluation", "result")["report"]).read_text("utf-8")
    assert "<code>slider:make</code>, an environment that the run" in page
    assert "<code>wall</code>" in page
    assert "inconclusive" in page.casefold()


def test_a_result_can_be_compared(oneiro):
    old, new = read("result/result.json"), oneiro("compare", "result", "result")
    assert_holds(new, {key: old[key] for key in ("outcomes", "success_interval", "violations")})
    assert (new["comparison"]["paired"], new["comparison"]["gain"]) == (True, 0)


@pytest.mark.usefixtures("same_simulator")
def test_collect_resumes(oneiro, resume):
    first = Path("rollouts-unfinished/data/chunk-000/file-000.parquet")
    written = first.stat().st_mtime_ns
    resume("rollouts")
    assert first.stat().st_mtime_ns == written
    assert oneiro("inspect", "rollouts-unfinished") == oneiro("inspect", "rollouts")


@pytest.mark.usefixtures("same_simulator")
def test_eval_resumes_with_the_outcomes_that_it_had(resume):
    journal = Path(".result-unfinished.unfinished.json")
    content = read(journal)
    baseline = max(content["pages"].values(), key=len)
    baseline["7"]["success"] = True  # It failed, and would again if it were played again.
    journal.write_text(json.dumps(content))
    old, new = read("result/result.json"), resume("result")
    assert new["outcomes"] == old["outcomes"]
    assert new["baseline"]["outcomes"] == [*old["baseline"]["outcomes"][:7], 1]


def test_fit_world_resumes_to_the_weights_of_an_unbroken_fit(resume):
    resume("points")
    assert_same_weights("points-unfinished", "points")
    split = read("points-unfinished/world.json")["fit"]["settings"]["split"]
    assert split == {"validation": [9, 19, 29], "test": []}


def test_train_resumes_to_the_weights_of_an_unbroken_run(resume):
    before = Path("run-unfinished/metrics.jsonl").read_text().splitlines()
    resume("run")
    after = Path("run-unfinished/metrics.jsonl").read_text().splitlines()
    assert len(after) == len(before) + 1
    assert_holds(json.loads(after[1]), {"time/total": json.loads(before[1])["time/total"]})
    assert_same_weights("run-unfinished/policy", "run/policy")


@pytest.mark.usefixtures("same_simulator")
def test_improve_resumes_in_the_middle_of_a_fit(oneiro, resume):
    resume("rounds", "--env slider:make")
    old, new = (read(f"{run}/rounds/1/round.json") for run in ("rounds", "rounds-unfinished"))
    fields = "recorded_episodes", "real_episodes", "candidate", "measured_before"
    assert_holds(new, {key: old[key] for key in fields})
    assert oneiro("inspect", "rounds-unfinished")["rounds"] == 1


def test_what_used_a_removed_setting_says_why_it_cannot_resume(oneiro):
    lines = {
        "coach, revisit_share": f"{stored.RESUMABLE['coached']} --out coached-unfinished",
        "revisit_share": "train --out coached-unfinished/rounds/1/train",
        "match_policy": "fit world rollouts --out matched",
    }
    for names, line in lines.items():
        assert f"have been removed ({names})" in oneiro.refuses(*line.split(), "--resume")
