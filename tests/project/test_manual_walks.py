"""Pages' commands as they are written there, in order, with flags that make them small."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from manual import blocks, commands
from reaching import write_base, write_recipe

from oneiro.cli.plan import describe_plan
from oneiro.core.files import fingerprint
from oneiro.data.dataset import Dataset

pytestmark = pytest.mark.slow

STAGES = " ".join(
    f"--{part}-fit.steps 1 --{part}-fit.batch 4" for part in ("codec", "dynamics", "head")
)
SMALL = {
    "collect": "--episodes 2 --limit 3 --workers 1",
    "fit policy": "--steps 2 --batch 4 --workers 1",
    "fit world": f"{STAGES} --videos 0 --workers 1",
    "keyframes": "--workers 1",
    "audit": "--videos 0 --workers 1",
    "train": "--iterations 1 --grpo.groups 1 --grpo.group-size 2 --eval.episodes 1 --workers 1",
    "eval": "--episodes 2 --videos 0 --workers 1",
}
SMALL_ROUNDS = """
dynamics_fit = { steps = 1, batch = 4 }
head_fit = { steps = 1, batch = 4 }
videos = 0

[audit]
videos = 1

[train]
ignore_audit = true
iterations = 1
grpo = { groups = 2, group_size = 2 }
eval = { episodes = 2 }

[eval]
episodes = 8
videos = 1
"""


def name_of(words):
    return " ".join(words[: 2 if words[0] == "fit" else 1])


@pytest.fixture
def walk(oneiro, tmp_path, monkeypatch):
    """Runs lines in an empty folder, and gives the last result of each command."""
    monkeypatch.chdir(tmp_path)

    def run(lines, **small):
        results = {}
        for words in lines:
            name = name_of(words)
            flags = f"{SMALL.get(name, '')} {small.get(name, '')}"
            results[name] = oneiro(*words, *flags.split())
        return results

    return run


def test_the_fine_tuning_page_leads_from_nothing_to_an_export_and_through_a_round(walk, starter):
    pytest.importorskip("mujoco", reason="needs the MuJoCo simulator")
    np.save("actions.npy", np.zeros((8, 4)))
    Path("rounds.toml").write_text(blocks("finetuning.md", "toml")[0] + SMALL_ROUNDS)
    lines = commands("finetuning.md")
    walk(lines[:2])
    # A clone of two steps never succeeds, and a world model needs both outcomes.
    shutil.rmtree("baseline")
    shutil.copytree(starter / "baseline", "baseline")
    walk(lines[2:3], collect="--episodes 20 --limit 20")
    Path("episodes/meta/oneiro.json").unlink()  # As another tool would have written it.
    results = walk(lines[3:], train="--ignore-audit", improve="--rounds 1 --budget 26")

    assert results["eval"]["verdict"] == "inconclusive"
    assert "inconclusive" in Path("run/report.html").read_text()
    assert Path("dream.mp4").is_file()
    assert fingerprint(Path("exported")) == fingerprint(Path("run/policy"))
    assert [one["verdict"] for one in results["improve"]["rounds"]] == ["inconclusive"]
    assert len(Dataset(Path("rounds/rounds/1/episodes"))) == 10


def test_the_safety_page_leads_to_a_verdict_on_a_budget(walk, starter, tiny_encoder):
    pytest.importorskip("mujoco", reason="needs the MuJoCo simulator")
    improving, measuring, *fitting, training = commands("safety.md")
    shutil.copytree(starter / "safe/baseline", "baseline")
    walk([improving], improve=f"--encoder {tiny_encoder} --dry-run")
    walk(fitting, collect="--episodes 4 --limit 5")
    assert Path("world/cost_head.safetensors").is_file()
    # So brief a fit can resolve no budget.
    shutil.rmtree("world")
    shutil.copytree(starter / "safe/world", "world")
    walk([training])
    shutil.copytree("run/policy", "safer/policy")
    assert walk([measuring])["eval"]["safety_budgets"]


@pytest.mark.usefixtures("reach")
def test_the_tutorial_leads_to_an_export_and_the_stages_to_an_estimate(oneiro, walk, tiny_encoder):
    """In a scene that needs no simulator, and learns within seconds."""
    write_base(Path("baseline"))
    shutil.copytree("baseline", "runs/demo/baseline")
    recipe = write_recipe(Path("small.toml"), budget=200, scenes=60, steps=200)
    _demo, *tutorial = commands("tutorial.md")
    results = []
    for words in tutorial + commands("methods.md"):
        words = ["reach/open" if word == "tabletop" else word for word in words]
        flags = {
            "improve": f"{recipe} --rounds 1 --encoder {tiny_encoder} --workers 1",
            "collect": "--workers 1",
            "fit world": f"--encoder {tiny_encoder} --steps 150 --critic-steps 25 --batch 32 "
            "--workers 1",
            "fit policy": SMALL["fit policy"],
            "train": "--iterations 25 --batch 32",
            "eval": "" if "--world" in words else SMALL["eval"],
        }
        results.append(oneiro(*words, *flags.get(name_of(words), "").split()))
    assert Path("exported/base/policy.json").is_file()
    assert [len(result["ranking"]) for result in results if "ranking" in result] == [2]
    assert Path("distilled/policy.json").is_file()
    Path("recipe.toml").write_text(blocks("methods.md", "toml")[0])
    given = "--env", "reach", "--encoder", tiny_encoder, "--out", "planned", "--dry-run"
    assert oneiro("improve", "recipe.toml", *given)["recorded_episodes"] == [200] * 3


def test_the_tutorial_shows_the_plan_that_a_dry_run_prints(walk, starter, tiny_encoder):
    pytest.importorskip("mujoco", reason="needs the MuJoCo simulator")
    shutil.copytree(starter / "baseline", "runs/demo/baseline")
    planning = [words for words in commands("tutorial.md") if "--dry-run" in words]
    plan = walk(planning, improve=f"--encoder {tiny_encoder}")["improve"]
    shown = blocks("tutorial.md", "text")[0].splitlines()
    differing = set(shown) ^ set(describe_plan(plan).splitlines())
    assert [line for line in differing if not line.startswith("Computing")] == []


def test_the_example_env_is_recorded_cloned_and_measured(walk, tiny_encoder):
    Path("reach.py").write_text(blocks("own-env.md", "python")[0])
    results = walk(commands("own-env.md"), improve=f"--encoder {tiny_encoder}")
    assert (results["collect"]["success"], results["eval"]["episodes"]) == (1, 2)
    assert results["improve"]["recorded_episodes"] == [100] * 3


def test_wovrs_downloads_pass_a_dry_run(walk, golden, bundle):
    """To imagine at 256 x 256 takes too long for this file."""
    pytest.importorskip("sentencepiece", reason="needs the extra `vla`")
    shutil.copytree(bundle, "wovr/world")
    shutil.copytree(golden / "policies/openvla_oft_tiny", "wovr/policy")
    checks = [words for words in commands("wovr.md") if {"inspect", "--dry-run"} & set(words)]
    settings = walk(checks)["train"]["settings"]
    assert (settings["adapter_rank"], settings["keyframe_share"]) == (32, pytest.approx(1 / 3))
