"""The whole loop."""

import shutil

import numpy as np
import pytest

pytest.importorskip("mujoco", reason="needs the MuJoCo simulator")

from oneiro.cli.demo import command_runner
from oneiro.runs.folder import RunFolder
from oneiro.workflows.demo import DemoSettings, run_demo
from oneiro.workflows.starter import StarterRecipe
from oneiro.world_model.video.loading import read_world_config


def test_the_starter_files_fit_in_12_mb(starter):
    assert sum(path.stat().st_size for path in starter.rglob("*") if path.is_file()) <= 12_000_000


@pytest.mark.slow
def test_the_demo_leaves_its_policies_world_and_report(oneiro, short_run):
    found = {
        name: oneiro("inspect", short_run / name) for name in ("baseline", "policy", "world", "")
    }
    assert [part["kind"] for part in found.values()] == ["policy", "policy", "world", "run"]
    assert found["baseline"]["fingerprint"] != found["policy"]["fingerprint"]
    assert "Verdict" in (short_run / "report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_a_demo_is_kept_unless_told_otherwise(oneiro, short_run, short_looks, tmp_path):
    run = shutil.copytree(short_run, tmp_path / "run")
    flags = "demo", "--out", run, "--iterations", 2, "--episodes", 12, "--workers", 1
    assert "--resume" in oneiro.refuses(*flags)
    assert "seed: 0 against 1" in oneiro.refuses(*flags, "--resume", "--seed", 1)
    oneiro(*flags, "--resume")
    assert (run / "metrics.jsonl").read_text() == (short_run / "metrics.jsonl").read_text()


@pytest.mark.slow
def test_a_short_demo_raises_imagined_return_and_measured_success(oneiro, short_looks, tmp_path):
    result = oneiro("demo", "--out", tmp_path, "--iterations", 40, "--episodes", 200, "--seed", 7)
    returns = [row["imagined/return"] for row in RunFolder(tmp_path).read_metrics()[1:]]
    assert np.mean(returns[-10:]) > np.mean(returns[:10]) + 0.05
    assert 0.25 <= result["baseline"]["success"] <= 0.55
    assert result["verdict"] == "better"


@pytest.mark.slow
def test_a_short_safe_demo_cuts_imagined_violations_and_measures_them(
    oneiro, short_looks, tmp_path
):
    flags = "--iterations", 12, "--episodes", 40, "--seed", 7
    result = oneiro("demo", "--safe", "--out", tmp_path, *flags)
    unsafe = [row["imagined/rollouts_unsafe"] for row in RunFolder(tmp_path).read_metrics()[1:]]
    assert np.mean(unsafe[-4:]) < np.mean(unsafe[:4]) - 0.05
    assert result["baseline"]["unsafe"] >= 0.2
    assert result["violations"].keys() == {"robot_hazard", "object_hazard"}
    assert result["safety_budgets"]["any"]["budget"] == 0.05
    assert RunFolder(tmp_path).read_metrics()[-1]["multiplier/any"] > 0
    assert read_world_config(tmp_path / "world").spec.cameras == ("front", "wrist")
    assert "Safety budget of 5 %" in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_from_scratch_runs_the_public_commands_and_resumes(oneiro, short_looks, tmp_path):
    """At a size that learns next to nothing."""
    tiny = "--codec-fit.steps", 2, "--dynamics-fit.steps", 2, "--head-fit.steps", 2
    tiny += (
        "--codec-fit.batch",
        16,
        "--dynamics-fit.batch",
        16,
        "--head-fit.batch",
        16,
        "--videos",
        1,
    )
    recipe = StarterRecipe(
        demonstrations=8,
        cloning=("--steps", 700),
        cloning_seeds=1,
        selection_episodes=4,
        baseline_scenes=16,
        expert_scenes=2,
        first_fit=tiny,
        scouting=("--iterations", 1, "--grpo.groups", 2, "--eval.episodes", 8),
        scout_scenes=4,
        second_fit=tiny,
    )
    run, lines = command_runner("auto", workers=1), []

    def command(*words):
        lines.append(words[0] if words[0] != "fit" else f"fit {words[1]}")
        return run(*words, *(("--videos", 1) if words[0] == "eval" else ()))

    settings = DemoSettings(from_scratch=True, episodes=4, iterations=1)
    result = run_demo(command, settings, tmp_path, recipe=recipe)
    assert lines == [
        *("collect", "fit policy", "eval", "collect", "keyframes", "collect", "fit world"),
        *("train", "collect", "fit world", "train", "eval", "report"),
    ]
    assert (
        result["baseline"]["fingerprint"] == oneiro("inspect", tmp_path / "baseline")["fingerprint"]
    )
    assert oneiro("inspect", tmp_path / "world")["starts"]["initial"] == 15
    lines.clear()
    run_demo(command, settings, tmp_path, resume=True, recipe=recipe)
    assert lines == ["train", "eval", "report"]
