"""`improve` from nothing but an environment, to a score on held-out scenes."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from oneiro.core.files import copy_folder, fingerprint
from oneiro.core.interfaces import Scene
from oneiro.envs.kind import EnvKind, Task
from oneiro.envs.registry import find_env
from oneiro.envs.scenes import OFFICIAL_THEN_FRESH
from oneiro.pipeline import bootstrap, loop, tables
from oneiro.pipeline.finetune import stages

pytest.importorskip("mujoco", reason="needs the MuJoCo simulator")

RECIPE = """
method = "finetune"
env = "tabletop"
budget = 100
rounds = 1
demonstrations = { episodes = 2, frames = "png" }
baseline = { steps = 1, cameras = ["front"] }
eval = { episodes = 30, videos = 0 }
final = { episodes = 6, videos = 0 }
"""
LINE = "improve", "recipe.toml", "--out", "run", "--workers", 1


@pytest.fixture(autouse=True)
def recipe(tmp_path, monkeypatch, starter):
    """Learning gives the starter's policy."""

    def learn(state):
        assert state.given_datasets == [state.run.demonstrations]
        copy_folder(starter / "baseline", state.folder.train.policy)
        state.update(candidate="train")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(stages, "STAGES", [learn])
    monkeypatch.setattr("oneiro.evaluation.comparison.promotion.safety_warning", lambda _: None)
    monkeypatch.setattr("oneiro.report.rounds.rounds_chart", lambda _: "chart")
    Path("recipe.toml").write_text(RECIPE)


@pytest.mark.slow
def test_it_clones_a_first_policy_and_scores_the_last_on_other_layouts(oneiro, monkeypatch):
    def with_own_layouts(name, *options):
        kind = find_env(name, *options)
        fresh = replace(kind, versions={"init_states": "fresh"})
        return replace(kind, versions={"init_states": "official"}, for_training=lambda: fresh)

    def stop(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(tables, "find_env", with_own_layouts)
    for module, stage in ((bootstrap, "clone_policy"), (loop, "evaluate_in")):
        with monkeypatch.context() as patch:
            patch.setattr(module, stage, stop)
            assert oneiro.call(*LINE, "--resume") == 130
    found = oneiro(*LINE, "--resume")
    assert (found["promoted"], found["real_episodes"]) == (True, 100)
    assert found["rounds"][0]["recorded_episodes"] == 100 - 2 - 60 - 12
    assert found["final"]["baseline"]["fingerprint"] == fingerprint(Path("run/rounds/baseline"))
    assert found["final"]["fingerprint"] == fingerprint(Path("run/policy"))
    verdict = json.loads(Path("run/rounds/1/evaluation/result.json").read_text())["protocol"]
    quoted = found["final"]["protocol"]
    assert [p["versions"]["init_states"] for p in (verdict, quoted)] == ["fresh", "official"]
    assert verdict["seed"] != quoted["seed"]
    assert 'id="scores-final"' in Path("run/report.html").read_text()
    assert oneiro("inspect", "run")["real_episodes"] == 100

    with monkeypatch.context() as patch:
        for module, stage in ((bootstrap, "collect"), (loop, "evaluate_in")):
            patch.setattr(module, stage, None)
        assert oneiro.call(*LINE, "--resume") == 0
    assert "held-out scenes" in oneiro.out

    Path("run/notes.txt").write_text("mine")
    monkeypatch.setattr(bootstrap, "collect", stop)
    assert oneiro.call(*LINE, "--overwrite") == 130
    left = {path.name for path in Path("run").iterdir()}
    assert left == {"improve.json", "report.html", "notes.txt", ".oneiro-files"}


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("demonstrations = ", "# ", "needs [demonstrations] or `datasets`"),
        ("steps = 1", "init = 'x'", "'baseline.init'"),
        ('["front"]', '["side"]', "no camera 'side'"),
        ("episodes = 2,", "episodes = 2, noise = [0.1, 0.2],", "dx, dy, dz, grip"),
        ("episodes = 6", "episodes = 6, init_states = 'fresh'", "--init-states is for LIBERO"),
        ("rounds = 1", "simulator = { frame_size = 32 }", "--frame-size is for LIBERO"),
        ("budget = 100", "budget = 83", "Raise it above 83"),
    ],
)
def test_a_fault_is_named_before_any_demonstration(oneiro, old, new, cause):
    Path("recipe.toml").write_text(RECIPE.replace(old, new))
    assert cause in oneiro.refuses(*LINE)
    assert not Path("run").exists()


def test_a_policy_that_is_given_is_not_cloned(oneiro, starter):
    assert "baseline" in oneiro(*LINE, "--dry-run")["settings"]
    given = oneiro(*LINE, "--dry-run", "--policy", starter / "baseline")["settings"]
    assert "baseline" not in given


@pytest.mark.parametrize(("tasks", "seed"), [(1, 0), (1, 7), (3, 11)])
def test_each_official_layout_is_played_once_before_fresh_ones(tasks, seed):
    suite = tuple(Task(str(number), 10, 5) for number in range(tasks))
    kind = EnvKind("", None, 10, None, {"init_states": OFFICIAL_THEN_FRESH}, tasks=suite)
    scenes = [Scene(seed, number) for number in range(8 * tasks)]
    played = [(kind.task(scene).name, kind.init_state(scene)) for scene in scenes]
    assert sorted(played[: 5 * tasks]) == [(task.name, n) for task in suite for n in range(5)]
    assert {state for _, state in played[5 * tasks :]} == {None}
