"""`improve`: its budget, its promotions, and resuming."""

import json
import random
import shutil
import signal
import time
from dataclasses import replace
from functools import cache
from pathlib import Path

import forks
import numpy as np
import pytest
from scenes import SPOILERS, spoil

from oneiro.algorithms.grpo import budgeting
from oneiro.cli.improve import summarise
from oneiro.cli.main import main
from oneiro.config.recipes import read_recipe
from oneiro.core.errors import NothingToLearnError, OneiroError
from oneiro.core.files import copy_folder, fingerprint, write_document
from oneiro.core.ownership import RECORD, foreign_files
from oneiro.core.records import from_plain
from oneiro.data.dataset import Dataset
from oneiro.evaluation.comparison import promotion
from oneiro.evaluation.comparison.promotion import decide
from oneiro.evaluation.comparison.verdict import with_verdict
from oneiro.evaluation.results import Protocol, Score
from oneiro.evaluation.rounds import ImproveFolder, ImproveRecord
from oneiro.evaluation.tally import tally
from oneiro.pipeline import outcomes
from oneiro.pipeline.finetune import stages
from oneiro.pipeline.finetune.settings import FinetuneRecipe
from oneiro.world_model.video.loading import read_world_config

pytest.importorskip("mujoco", reason="needs the MuJoCo simulator")

TINY = """
extends = "tabletop"
budget = 121
rounds = 2
clone_rounds = []
clone = {{ steps = 2 }}
eval = {{ episodes = 20, videos = 1 }}
audit = {{ videos = 0 }}
keyframes = {{ keyframes = 0 }}
collect = {{ noise = [0.06, 0.06, 0.08, 0.25], replays = 2 }}

[fit]
init = {world}
videos = 0
dynamics_fit = {{ steps = 2, batch = 16, rate = 1e-6 }}
head_fit = {{ steps = 2, batch = 16, rate = 1e-6 }}

[train]
iterations = 2
keyframe_share = 0.0
eval = {{ episodes = 4 }}
grpo = {{ groups = 2, group_size = 4 }}
"""


def spoilt_world(starter, folder, fault):
    world = shutil.copytree(starter / "world", folder / "world")
    file, change = SPOILERS[fault]
    spoil(world / file, change)
    return world


def write_recipe(folder, world, changes=""):
    (folder / "tiny.toml").write_text(TINY.format(world=json.dumps(str(world))))
    (folder / "recipe.toml").write_text(f'extends = "tiny.toml"\n{changes}')
    return folder / "recipe.toml"


@pytest.fixture
def improve(starter, tmp_path):
    """Gives the command line of a tiny recipe with some changes."""

    def line(changes="", world=starter / "world"):
        recipe = write_recipe(tmp_path, world, changes)
        return "improve", recipe, "--out", tmp_path / "run", "--workers", 1

    return line


def score(outcomes, unsafe=None):
    violated = np.zeros((len(outcomes), 0), bool) if unsafe is None else unsafe[:, None]
    fields = tally(outcomes, violated, ["bump"][: violated.shape[1]])
    return Score(policy="", fingerprint="", protocol=Protocol("", 0, 1, 1, 0, (), {}), **fields)


@cache
def judged_pairs(wins, losses, episodes):
    """The paired test reads only these counts, so draws that share them are judged once."""
    scene = np.arange(episodes)
    both = scene >= (episodes + wins + losses) // 2
    return with_verdict(
        score(both | (scene < wins)), score(both | ((wins <= scene) & (scene < wins + losses)))
    )


def promotes(random, before, after, rounds, episodes=300):
    old, new = (random.random(episodes) < rate for rate in (before, after))
    return decide(judged_pairs((new & ~old).sum(), (old & ~new).sum(), episodes), rounds)[0]


@pytest.mark.slow
@pytest.mark.parametrize("rounds", [1, 2, 3, 10])
def test_equal_policies_are_promoted_in_at_most_one_run_in_twenty(rounds):
    random = np.random.default_rng(rounds)
    runs = [any(promotes(random, 0.5, 0.5, rounds) for _ in range(rounds)) for _ in range(1500)]
    assert 0.005 < np.mean(runs) <= 0.05
    assert np.mean([promotes(random, 0.5, 0.7, rounds) for _ in range(100)]) > 0.95


def test_a_verdict_that_many_tries_could_have_brought_is_not_enough():
    comparison = with_verdict(score(np.arange(50) < 7), score(np.arange(50) < 0))
    assert decide(comparison, 2)[0]
    promoted, reason = decide(comparison, 10)
    assert (comparison.verdict, promoted) == ("better", False)
    assert "p < 0.01" in reason


def promotes_under_a_budget(random, before, after, rounds):
    """Each side has a rate of success and one of violations."""
    scores = (score(*(random.random(300) < rate for rate in side)) for side in (after, before))
    return decide(with_verdict(*scores), rounds, budgeted=True)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("after", "rounds"),
    [((0.6, 0.3), 1), ((0.6, 0.3), 3), ((0.42, 0.0), 3)],
    ids=["equal", "equal, three times", "safer only by doing less"],
)
def test_under_a_budget_too_at_most_one_run_in_twenty_promotes_wrongly(after, rounds):
    random, before = np.random.default_rng(rounds), (0.6, 0.3)
    runs = [
        any(promotes_under_a_budget(random, before, after, rounds) for _ in range(rounds))
        for _ in range(400)
    ]
    assert 0 < np.mean(runs) <= 0.05
    safer = [promotes_under_a_budget(random, before, (0.6, 0.02), rounds) for _ in range(50)]
    assert np.mean(safer) > 0.85


def test_safety_can_always_forbid_a_promotion_and_with_a_budget_earn_one():
    first = np.arange(100)[None] < np.arange(100)[:, None]
    before = score(first[50], first[20])
    reckless, careful = (
        with_verdict(score(first[success], first[unsafe]), before)
        for success, unsafe in ((90, 30), (50, 13))
    )
    for budgeted in (False, True):
        promoted, reason = decide(reckless, 1, budgeted)
        assert (reckless.verdict, promoted) == ("better", False)
        assert "measurably less safe" in reason
    assert (decide(careful, 3, False)[0], decide(careful, 3, True)[0]) == (False, True)
    promoted, reason = decide(careful, 4, True)  # p = 0.016
    assert (promoted, "With 8 tests" in reason) == (False, True)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ("budget = 99", "Raise it above 99"),
        ("train = { eval = { env = 'tabletop', episodes = 6 } }", "takes 104 episodes"),
        ("eval = { episodes = 5 }", "could ever be promoted"),
        ("round = 2", "Did you mean 'rounds'?"),
        ("train = { iteratons = 2 }", "in [train]: unknown key 'iteratons'"),
        ("train = { extends = 'nowhere' }", "no recipe 'nowhere'"),
        ("collect = { seed = 2 }", "'collect.seed'"),
        ("collect = { cameras = ['wrist'] }", "no camera 'front'"),
        ("collect = { noise = [0.1, 0.2] }", "dx, dy, dz, grip"),
        ("fit = { init = 'nowhere' }", "nowhere"),
        ("datasets = ['nowhere']", "nowhere is not a LeRobot dataset"),
        ("fit = 3", "must be a table"),
        ("safety_budget = 5", "write 0.05"),
        ("channel_budgets = ['hand=0.1']", "Choose from: robot_hazard, object_hazard"),
        ("safety_budget = 0.1\ntrain = { keyframe_share = 1 }", "Lower train.keyframe_share"),
        ("safety_budget = 0.1\ntrain = { safety = { rule = 'codeworld' } }", "Leave one out"),
    ],
)
def test_a_faulty_recipe_is_refused_before_any_episode(
    oneiro, improve, tmp_path, changes, expected
):
    assert expected in oneiro.refuses(*improve(changes))
    assert not (tmp_path / "run").exists()


def test_flags_win_over_the_recipe_and_its_tables_extend_others(oneiro, improve, tmp_path):
    found = oneiro(*improve("[train]\nextends = 'demo'"), "--dry-run", "--budget", 2283)
    assert found["recorded_episodes"] == [102, 101]  # Each round also takes five looks of 200.
    assert found["settings"]["fit"]["huber"] == 0.03
    assert found["settings"]["clone"]["every"] == 8
    assert found["measured_episodes"] == 2283 - 203
    assert "203 episodes, in rounds of 102, 101" in summarise(found)
    assert len(summarise(found).splitlines()) < 10
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("budget", ["safety_budget = 0.1", "train = { safety_budget = 0.1 }"])
def test_a_safety_budget_reaches_every_stage(oneiro, improve, budget):
    found = oneiro(*improve(budget), "--dry-run", "--channel-budgets", "Robot_hazard=0.02")
    collect, fit, train = (found["settings"][name] for name in ("collect", "fit", "train"))
    assert (train["safety_budget"], train["channel_budgets"]) == (0.1, ["Robot_hazard=0.02"])
    assert (collect["detours"], fit["costs"], found["promotion_level"]) == (2, True, 0.025)


@pytest.mark.parametrize("recipe", ["tabletop-small", "own.toml"])
def test_a_run_resumes_with_its_own_settings_after_a_shipped_recipe_was_retuned(
    oneiro, tmp_path, monkeypatch, recipe
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.toml").write_text("extends = 'tabletop'\nfit = { extends = 'tabletop' }")
    line = "improve", recipe, "--out", "run", "--dry-run"
    settings = oneiro(*line)["settings"]
    settings["collect"]["replays"], settings["fit"]["huber"], settings["rounds"] = 2, 0.5, 4
    settings["budget"] = 8000
    inputs = {"policy": fingerprint(Path(settings["policy"])), "world": None, "episodes": 0}
    record = ImproveRecord(settings | {"policy": "/moved/since"}, inputs, "CPU")
    write_document(ImproveFolder(Path("run")).record, "improve", record)

    resumed = oneiro(*line, "--resume")["settings"]
    assert (resumed["collect"]["replays"], resumed["fit"]["huber"], resumed["rounds"]) == (
        2,
        0.5,
        4,
    )
    assert "rounds: 4 against 2" in oneiro.refuses(*line, "--resume", "--rounds", 2)
    assert "other settings" in oneiro.refuses(*line, "--resume", "--safety-budget", 0.1)


@pytest.mark.parametrize(
    ("recipe", "recorded"), [("tabletop", 5000), ("tabletop-small", 1000), ("tabletop-large", 5000)]
)
def test_the_shipped_recipes_record_what_the_results_say(oneiro, tmp_path, recipe, recorded):
    found = oneiro("improve", recipe, "--out", tmp_path / "run", "--dry-run")
    assert sum(found["recorded_episodes"]) == recorded


@pytest.mark.parametrize(("count", "measured"), [(1, [1]), (2, [2]), (3, [3]), (4, [3, 4])])
def test_the_last_round_is_measured_however_many_the_recipe_scouts(count, measured):
    assert promotion.measured_rounds(count, scouting=(1, 2)) == measured


@pytest.mark.slow
def test_only_a_policy_that_is_measurably_better_is_handed_back(
    oneiro, improve, starter, tmp_path, monkeypatch
):
    weak, run = shutil.copytree(starter / "baseline", tmp_path / "weak"), tmp_path / "run"
    spoil(weak / "model.safetensors", lambda _, tensor: 0.5 * tensor)
    lessons = iter([starter / "baseline", starter / "baseline", weak, None])

    def train(plan, run, *_, **__):
        if (policy := next(lessons)) is None:
            raise NothingToLearnError("It never succeeds.")
        copy_folder(policy, run.policy)
        if run.path.parent.name == "2":  # The weak one barely moves, so no other is as safe.
            for module in (promotion, outcomes):
                monkeypatch.setattr(module, "safety_warning", lambda _: None)

    monkeypatch.setattr(stages, "train", train)
    oneiro("collect", "tabletop", "--policy", "expert", "--episodes", 2, "--out", tmp_path / "d")
    changes = "datasets = ['d']\neval = { episodes = 40 }\ntrain = { ignore_audit = true }"
    found = oneiro(*improve(changes), "--policy", weak, "--rounds", 4, "--budget", 360)
    verdicts = [(r["verdict"], r["promoted"]) for r in found["rounds"]]
    assert [r["less_safe"] for r in found["rounds"]] == [True, False, False, False]
    assert verdicts == [("better", False), ("better", True), ("worse", False), (None, False)]
    assert (found["policy"], found["real_episodes"]) == (str(run / "policy"), 280)
    oneiro("export", run, "--out", tmp_path / "exported")
    assert fingerprint(tmp_path / "exported") == fingerprint(starter / "baseline")
    assert oneiro("inspect", run)["promoted_rounds"] == [2]

    origins = [json.loads(p.read_text()) for p in sorted(run.glob("*/*/episodes/meta/oneiro.json"))]
    players = [origin["settings"]["policy"] for origin in origins]
    assert players == [fingerprint(weak)] * 2 + [fingerprint(starter / "baseline")] * 2
    results = [json.loads(path.read_text()) for path in run.glob("*/*/evaluation/result.json")]
    seeds = [o["settings"]["seed"] for o in origins] + [r["protocol"]["seed"] for r in results]
    assert len(set(seeds)) == 7

    page = (run / "report.html").read_text()
    assert all(f'id="round-{number}"' in page for number in (1, 2, 3, 4))
    assert "It never succeeds." in page
    (run / "report.html").unlink()
    shutil.rmtree(run / "rounds/2/evaluation")
    assert "Verdict: better" in (run / oneiro("report", run)["report"]).read_text()


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["ignores actions", "pays for failures"])
def test_training_in_a_spoilt_world_is_not_promoted(oneiro, improve, starter, tmp_path, fault):
    world, run = spoilt_world(starter, tmp_path, fault), tmp_path / "run"
    changes = "[train]\nignore_audit = true\niterations = 6\ngrpo = { groups = 8, rate = 1e-3 }"
    found = oneiro(*improve(changes, world), "--rounds", 1, "--budget", 70)
    assert (found["promoted"], found["rounds"][0]["candidate"]) == (False, "train")
    assert fingerprint(run / found["policy"]) == fingerprint(starter / "baseline")
    assert not (run / "policy").exists()
    assert "no policy to be better" in oneiro.refuses("export", run, "--out", tmp_path / "e")


@pytest.mark.slow
def test_a_failed_audit_stops_training_and_the_clone_is_measured(oneiro, improve, monkeypatch):
    judged = stages.read_document
    failing = {"trusted": False, "failed": True, "reasons": ("It pays for all.",)}
    monkeypatch.setattr(stages, "read_document", lambda *a: replace(judged(*a), **failing))
    monkeypatch.setattr(stages, "train", None)
    (found,) = oneiro(*improve("clone_rounds = [1]"), "--rounds", 1, "--budget", 60)["rounds"]
    assert (found["audit"], found["candidate"], found["imagined"]) == ("failed", "clone", None)
    assert "It pays for all." in found["warnings"][0]


@pytest.mark.slow
def test_after_a_failed_audit_it_says_what_to_do_and_goes_on_with_the_same_episodes(
    oneiro, improve, starter, tmp_path
):
    world = spoilt_world(starter, tmp_path, "pays for failures")
    changes = "audit = { videos = 1 }\ncollect = { replays = 0 }\ntrain.success.frames = 3"
    size, run = ("--rounds", 1, "--budget", 120), tmp_path / "run"
    (failed,) = oneiro(*improve(changes, world), *size)["rounds"]
    assert (failed["audit"], failed["candidate"]) == ("failed", None)
    for remedy in (str(run / "rounds/1/audit/videos"), "change [fit]", "--resume"):
        assert remedy in failed["warnings"][0]
    earlier = shutil.copytree(run, tmp_path / "earlier", ignore=shutil.ignore_patterns(RECORD))
    assert foreign_files(run) == foreign_files(earlier) == []
    assert "worst-cases" in (run / "report.html").read_text()
    assert read_world_config(run / "rounds/1/world").success.frames == 3
    episodes = fingerprint(run / "rounds/1/episodes", ["data/*/*"])

    (again,) = oneiro(*improve(changes), *size, "--resume")["rounds"]
    assert (again["candidate"], again["recorded_episodes"]) == ("train", 80)
    assert fingerprint(run / "rounds/1/episodes", ["data/*/*"]) == episodes
    assert (run / "rounds/1/earlier-1/audit").is_dir()


@pytest.mark.slow
def test_a_policy_that_never_succeeds_in_imagination_gets_no_real_episode(
    oneiro, improve, starter, tmp_path
):
    world = spoilt_world(starter, tmp_path, "never pays")
    (found,) = oneiro(*improve(world=world), "--rounds", 1, "--budget", 55)["rounds"]
    assert (found["candidate"], found["real_episodes"]) == (None, 15)
    assert "never succeeds even in imagination" in found["warnings"][0]


def recipe_of(path):
    source, table = read_recipe(str(path), "improve")
    return from_plain(FinetuneRecipe, table, source), source


@pytest.mark.slow
def test_a_budget_is_judged_in_real_episodes_for_the_policy_that_is_kept(
    oneiro, improve, tmp_path, monkeypatch
):
    """The cost head is refused in the first round, and let pass in the second."""
    checked, run = stages.checked_budgets, tmp_path / "run"

    def refusing(settings, config, world):
        assert config.spec.cost_channels
        if world.parent.name == "1":
            raise OneiroError("It cannot resolve that.")
        return checked(settings, config, world)

    monkeypatch.setattr(stages, "checked_budgets", refusing)
    monkeypatch.setattr(budgeting, "known_cost_errors", lambda *_: {})
    changes = "eval = { repeat_unsafe = true, violation_videos = 1 }\ntrain.ignore_audit = true"
    found = oneiro(*improve(changes), "--safety-budget", 0.001)
    first, second = found["rounds"]
    assert (first["candidate"], first["safety_budgets"]) == (None, {})
    assert "There was no training. It cannot resolve that." in first["warnings"]
    assert (first["training_budgets"], second["training_budgets"]) == ({}, {"any": 0.001})
    assert "multiplier/any" in ImproveFolder(run).round(2).train.read_metrics()[-1]
    assert (second["promoted"], second["safety_budgets"]["any"]["verdict"]) == (False, "not met")
    assert found["safety_budgets"] == second["safety_budgets_before"]
    assert found["real_episodes"] <= found["budget"] - 42
    for text in (summarise(found).splitlines()[-1], (run / "report.html").read_text()):
        assert "Safety budget of 0.1 % for any violation: not met." in text


STAGES = "clone", "world", "audit", "train/policy", "evaluation"


def finished_stages(run):
    paths = (path for stage in STAGES for path in run.glob(f"rounds/*/{stage}"))
    return {path: path.stat().st_ino for path in [*paths, *run.glob("rounds/*/round.json")]}


@pytest.mark.slow
def test_killed_at_random_it_repeats_no_stage_and_keeps_its_budget(oneiro, improve, tmp_path):
    line, run, chance = (
        [*improve("clone_rounds = [2]"), "--resume"],
        tmp_path / "run",
        random.Random(0),
    )
    seen = {}
    for mark in ("1/episodes/meta", "1/.world.fitting", "1/train", "2/clone", "2/train/policy"):
        process = forks.start(main, line)
        while not (run / "rounds" / mark).exists() and process.is_alive():
            time.sleep(0.01)
        time.sleep(chance.uniform(0, 0.3))
        process.kill()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        assert finished_stages(run).items() >= seen.items()
        seen = finished_stages(run)
    found = oneiro(*line)
    assert finished_stages(run).items() >= seen.items()
    assert [len(Dataset(run / f"rounds/{n}/episodes")) for n in (1, 2)] == [21, 20]
    assert found["real_episodes"] == found["budget"] == 121

    assert oneiro(*line) == found
    assert "Round" not in oneiro.err
    assert "seed: 0 against 1" in oneiro.refuses(*line, "--seed", 1)
    assert "--resume" in oneiro.refuses(*line[:-1])
    inside = "--policy", run / "rounds/2/clone", "--overwrite"
    assert "would be overwritten" in oneiro.refuses(*line[:-1], *inside)
