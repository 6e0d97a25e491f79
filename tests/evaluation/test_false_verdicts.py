"""Ways in which a policy could be called better than its equal."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scenes import DOT_ENV, DotSimulator, dot_episode, make_policy, relabel, write_dataset

from oneiro.core.errors import OneiroError
from oneiro.core.files import write_document, write_json
from oneiro.core.protocol import Protocol
from oneiro.data import layout
from oneiro.data.dataset import Dataset
from oneiro.data.label_file import Label
from oneiro.envs import registry
from oneiro.evaluation.comparison.datasets import compare_datasets
from oneiro.evaluation.comparison.verdict import compare, with_verdict
from oneiro.evaluation.real.pooling import Outcome, pool
from oneiro.evaluation.results import read_evaluation
from oneiro.report.paths import path_hider
from oneiro.rollout.actors import Player

RUNS, EPISODES, ONE = 400, 60, ("--workers", 1, "--videos", 0)
SCENES = {
    "seeded": lambda random: np.arange(EPISODES),
    "five scenes in turn": lambda random: np.arange(EPISODES) % 5,
    "one scene": lambda random: np.zeros(EPISODES, int),
    "unseeded": lambda random: random.integers(10**6, size=EPISODES),
    "unseeded, of eight scenes": lambda random: random.integers(8, size=EPISODES),
}


def scored(name, scenes, wins):
    outcomes = [Outcome(bool(wins(scene)), (), "", f"scene {scene}") for scene in scenes]
    return pool([DOT_ENV], [outcomes], Player(name, name, None, 8), seed=0)


@pytest.mark.parametrize("draw", SCENES.values(), ids=SCENES)
def test_equal_policies_are_called_better_in_at_most_one_run_in_twenty(draw):
    """Each always wins or always loses a scene, and wins half of all scenes."""
    random, verdicts = np.random.default_rng(0), []
    for _ in range(RUNS):
        wins = random.random((2, 1009)) < 0.5
        old, new = (
            scored(str(side), draw(random), lambda scene, own=wins[side]: own[scene % 1009])
            for side in (0, 1)
        )
        verdicts.append(compare(old, new).verdict)
    assert verdicts.count("better") <= 0.05 * RUNS


@pytest.mark.parametrize(("scenes", "paired"), [("seeded", True), ("unseeded", False)])
def test_a_better_policy_is_still_found(scenes, paired):
    random = np.random.default_rng(0)
    old = scored("old", SCENES[scenes](random), lambda scene: scene % 4 == 0)
    result = with_verdict(scored("new", SCENES[scenes](random), lambda scene: scene % 4 > 0), old)
    assert (result.verdict, result.comparison.paired) == ("better", paired)
    assert any("different scenes for the same seeds" in text for text in result.warnings) != paired


class Stubborn(DotSimulator):
    """It ignores its seed. Only the expert, which pushes on action 5, succeeds."""

    def reset(self, scene):
        return super().reset(scene._replace(number=self.number()))

    def number(self):
        return 0

    def step(self, action):
        return super().step(action)[0] and self.column == 2, np.array([False])


class Wayward(Stubborn):
    numbers = iter(range(0, 10**6, 2))

    def number(self):
        return next(self.numbers)


@pytest.fixture
def envs(monkeypatch, tmp_path):
    kinds = {
        "dots": DOT_ENV,
        "same": replace(DOT_ENV, name="same"),
        "stubborn": replace(DOT_ENV, make_simulator=Stubborn),
        "wayward": replace(DOT_ENV, make_simulator=Wayward),
    }
    for name in kinds:
        monkeypatch.setitem(registry.FAMILIES, name, lambda *_, name=name: kinds[name])
    monkeypatch.chdir(tmp_path)
    make_policy().save(Path("policy"))
    return kinds


def test_an_env_that_ignores_its_seed_is_found_out(oneiro, envs):
    given = "--policy", "expert", "--baseline", "policy", "--episodes", 12, *ONE
    once = oneiro("eval", "stubborn", *given)
    assert (once["comparison"]["gain"], once["verdict"]) == (1, "inconclusive")
    assert "in only 1 different scenes" in " ".join(once["warnings"])
    unpaired = oneiro("eval", "wayward", *given)
    assert (unpaired["comparison"]["paired"], unpaired["verdict"]) == (False, "better")
    # The expert looks through no camera, and the policy through one.
    assert oneiro("eval", "dots", *given)["comparison"]["paired"]


@pytest.mark.parametrize("frames", ["png", "video"])
def test_recordings_of_one_scene_count_once(oneiro, envs, frames):
    for name in ("policy", "expert"):
        given = "--policy", name, "--episodes", 12, "--noise", 0.01, "--frames", frames
        oneiro("collect", "stubborn", *given, "--out", f"{name}-episodes", "--workers", 1)
    found = oneiro("compare", "policy-episodes", "expert-episodes")
    assert (found["comparison"]["gain"], found["verdict"]) == (1, "inconclusive")


def test_recordings_are_paired_by_their_pictures_and_need_the_same_noise(oneiro, envs):
    def recorded(env, *flags):
        given = "--policy", "expert", "--episodes", 5, "--noise", 0.01, "--workers", 1, *flags
        oneiro("collect", env, *given, "--out", out := f"episodes-{next(numbers)}")
        return out

    numbers = iter(range(9))
    for env, paired in (("dots", True), ("wayward", False)):
        assert oneiro("compare", recorded(env), recorded(env))["comparison"]["paired"] == paired
    assert "noise" in oneiro.refuses("compare", "episodes-0", recorded("dots", "--vary-noise"))


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (("--max-steps", 8), "max_steps"),
        (("--chunk", 4), "chunk"),
        (("--exploration", 1), "explor"),
    ],
)
def test_there_is_no_verdict_across_protocols(oneiro, envs, flags, named):
    line = "eval", "dots", "--policy", "policy", "--episodes", 4, *ONE
    oneiro(*line, *flags, "--out", "first")
    oneiro(*line, "--out", "second")
    assert named in oneiro.refuses("compare", "first", "second")


def test_a_policys_own_chunk_is_no_protocol_but_a_shortened_one_is():
    old = scored("old", range(9), bool)
    new = replace(old, fingerprint="new", protocol=replace(old.protocol, chunk=4))
    assert compare(old, new).paired
    with pytest.raises(OneiroError, match="chunk: 8 against 4"):
        compare(old, replace(new, protocol=replace(new.protocol, whole_chunk=False)))


def test_the_renderer_is_part_of_the_protocol(oneiro, envs):
    for renderer, out in (({}, "unknown"), ({"renderer": "Mesa"}, "a"), ({"renderer": "GPU"}, "b")):
        envs["dots"] = replace(DOT_ENV, versions=DOT_ENV.versions | renderer)
        oneiro("eval", "dots", "--policy", "policy", "--episodes", 2, *ONE, "--out", out)
        recording = "collect", "dots", "--policy", "expert", "--workers", 1, "--resume"
        oneiro(*recording, "--episodes", 1, "--out", f"{out}-episodes")
    assert "renderer: Mesa against GPU" in oneiro.refuses("compare", "a", "b")
    assert "renderer" in oneiro.refuses(*recording, "--episodes", 2, "--out", "a-episodes")
    # What was stored before renderers were recorded still opens.
    assert oneiro("compare", "unknown", "b")["verdict"] == "inconclusive"
    oneiro(*recording, "--episodes", 2, "--out", "unknown-episodes")


def test_seen_scenes_are_known_under_another_name(oneiro, envs):
    recording = "--policy", "expert", "--episodes", 2, "--seed", 5, "--workers", 1
    oneiro("collect", "dots", *recording, "--out", "shown")
    oneiro("fit", "policy", "shown", "--steps", 1, "--out", "clone", "--workers", 1)
    for seed in (5, 6):
        found = oneiro("eval", "same", "--policy", "clone", "--episodes", 2, "--seed", seed, *ONE)
        assert any("shaped by scenes" in text for text in found["warnings"]) == (seed == 5)


def unlabelled(root, column):
    episodes = [dot_episode(number, 4) for number in range(20)]
    write_dataset(root, [replace(e, states=e.states + n) for n, e in enumerate(episodes)])
    if column != layout.SUCCESS:
        relabel(root, column, lambda success: 0.0 * success)
    (root / layout.ORIGIN).unlink()
    return root


def label(root, outcomes):
    identities = Dataset(root).label_file.episodes
    labels = [Label(n, bool(won), hash=identities[n].hash) for n, won in enumerate(outcomes)]
    write_document(root / layout.LABELS, "labels", {"labels": labels})


@pytest.mark.parametrize("column", ["next.reward", layout.SUCCESS])
def test_a_column_that_never_shows_a_success_is_no_label(oneiro, tmp_path, column):
    old, new = (unlabelled(tmp_path / name, column) for name in ("old", "new"))
    label(old, [1, 0, 1, 0, 1])
    label(new, [1, 0, 1, 0, 1] * 4)
    said = oneiro.refuses("compare", old, new)
    assert "episodes 5, 6, 7" in said
    assert "15 of 20 are unlabelled" in said


@pytest.mark.slow
def test_missing_labels_never_help_an_equal_policy(tmp_path):
    roots = [unlabelled(tmp_path / name, "next.reward") for name in ("old", "new")]
    random, verdicts = np.random.default_rng(0), []
    for _ in range(20):
        label(roots[0], random.random(random.choice([3, 5, 20])) < 0.7)
        label(roots[1], random.random(20) < 0.7)
        try:
            verdicts.append(compare_datasets(*roots).verdict)
        except OneiroError:
            verdicts.append(None)
    assert verdicts.count("better") <= 1
    assert "inconclusive" in verdicts


@pytest.mark.slow
def test_the_strongest_evidence_leads_the_report_and_no_path_is_shared(oneiro, short_run, tmp_path):
    run = shutil.copytree(short_run, tmp_path / "Jane Doe" / "run")
    small = read_evaluation(run / "evaluations/001")
    old, new = (
        replace(
            scored(side.fingerprint, range(500), wins),
            protocol=side.protocol,
            policy=str(run / "p"),
        )
        for side, wins in ((small.baseline, lambda n: n % 3 == 0), (small, lambda n: n % 3 > 0))
    )
    write_json(run / "evaluations/000/result.json", with_verdict(new, old).to_json())
    (run / "evaluations/001/result.json").touch()
    record = json.loads((run / "run.json").read_text())
    record["settings"]["world"] = str(tmp_path / "Jane Doe" / "gone")
    (run / "run.json").write_text(json.dumps(record))
    oneiro("report", run)
    page = (run / "report.html").read_text()
    assert "<h1>Verdict: better</h1>" in page
    assert page.index("<tr><th>000</th>") < page.index("<tr><th>001</th>")
    assert "Jane" not in page
    assert str(tmp_path.parents[1]) not in page


def test_paths_are_hidden_and_other_slashes_are_not(tmp_path):
    run, policy = tmp_path / "run", tmp_path / "my files" / "policy"
    hide = path_hider(run, {"protocol": Protocol(str(policy), 0, 0, 0, 0, (), {})})
    assert hide(f"{policy} or {run}/world, in {tmp_path}/a/b.") == "…/policy or run/world, in …/b."
    for text in ("libero/spatial/0", "http://127.0.0.1:8/a/b", "put /this/there", "</script>"):
        assert hide(text) == text
