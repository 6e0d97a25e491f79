"""What may count as evidence in an audit, and that a failure does not go away."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from paying import pay_now_and_then
from scenes import SPEC, TINY_WORLD, dot_episode, make_policy, write_dataset

from oneiro.algorithms.fitting import stages
from oneiro.core.interfaces import Scene
from oneiro.data import layout
from oneiro.data.episode import episode_hash
from oneiro.evaluation.audits import evidence
from oneiro.evaluation.audits.criteria import FrameError, find_faults
from oneiro.evaluation.audits.evidence import EVIDENCE_FILE
from oneiro.evaluation.audits.findings import Findings
from oneiro.evaluation.audits.replays import Replay
from oneiro.evaluation.audits.task_findings import TaskFindings
from oneiro.rollout import imagined
from oneiro.world_model.video.config import SuccessRule
from oneiro.world_model.video.loading import read_world_config

ONE = "--workers", 1
DISTILLING = "--rollouts", 16, "--fidelity-groups", 1, "--exploration", 0.5, *ONE
DISTILLING += "--dynamics-fit.steps", 1, "--head-fit.steps", 1


def episodes(count, seed, scenes=True):
    found = [dot_episode(n, 12, success_at=8 if n % 3 else None) for n in range(count)]
    return [
        replace(e, actions=e.actions + np.float32([0, (100 * seed + n) / 1e4]), scene=scene)
        for n, e in enumerate(found)
        for scene in [Scene(seed, n) if scenes else None]
    ]


@pytest.fixture(scope="module")
def home(oneiro, tmp_path_factory):
    home = tmp_path_factory.mktemp("evidence")
    for seed, name in enumerate(["fitted", "fresh", "more"]):
        write_dataset(home / name, episodes(12 if seed else 20, seed))
    rule = "--success.frames", 3, "--success.threshold", 0.6
    oneiro("fit", "world", home / "fitted", *TINY_WORLD, *rule, "--videos", 0, "--out", home / "w")
    oneiro("keyframes", home / "fitted", "--out", home / "w/starts", *ONE)
    make_policy().save(home / "policy")
    return home


@pytest.fixture
def world(home, tmp_path):
    return shutil.copytree(home / "w", tmp_path / "world")


def training(home, world):
    given = "--policy", home / "policy", "--world", world
    return "train", *given, "--out", world.with_name("run"), "--dry-run"


def test_an_episode_counts_once_and_audits_are_pooled(oneiro, home, world):
    assert oneiro("audit", world, *[home / "fresh"] * 11, *ONE)["episodes"] == 12
    assert oneiro("audit", world, home / "fresh", *ONE)["episodes"] == 12
    assert oneiro("audit", world, home / "more", *ONE)["episodes"] == 24


@pytest.mark.parametrize("copy", ["without its origin", "without its scenes, in another order"])
def test_training_episodes_are_known_by_their_content(oneiro, home, world, tmp_path, copy):
    if copy == "without its origin":
        root = shutil.copytree(home / "fitted", tmp_path / "copy")
    else:
        root = write_dataset(tmp_path / "copy", episodes(20, 0, scenes=False)[::-1])
    (root / layout.ORIGIN).unlink()
    found = oneiro("audit", world, root, *ONE)
    assert (found["episodes"], found["episodes_trained_on"]) == (2, 18)


def test_episodes_that_chose_anything_do_not_audit(oneiro, home, tmp_path, monkeypatch):
    used, check = {}, stages.Stages.check

    def watch(self, *arguments):
        used.update(training=self.training, choosing=self.held_out)
        return check(self, *arguments)

    monkeypatch.setattr(stages.Stages, "check", watch)
    oneiro("fit", "world", home / "fitted", *TINY_WORLD, "--videos", 0, "--out", tmp_path / "w")
    oneiro("audit", tmp_path / "w", home / "fitted", *ONE)
    (kept,) = json.loads((tmp_path / "w" / EVIDENCE_FILE).read_text())["rules"]
    hashes = list(map(episode_hash, episodes(20, 0)))
    audited = sorted(map(hashes.index, kept["episodes"]))
    assert (used["choosing"], audited) == ([8, 18], [9, 19])
    assert sorted([*used["training"], *used["choosing"], *audited]) == list(range(20))


def test_a_world_that_chose_by_its_held_out_episodes_is_not_audited_on_them(oneiro, home, world):
    config = json.loads((world / "world.json").read_text())
    del config["spared_episodes"], config["success"]
    (world / "world.json").write_text(json.dumps(config | {"seen_episodes": []}))
    assert oneiro("audit", world, home / "fitted", *ONE)["episodes"] == 0


@pytest.mark.parametrize(("error", "fails"), [(49.0, True), (23.0, False)])
def test_far_worse_pictures_than_a_frozen_frames_fail_on_few_episodes(error, fails):
    faults, gaps = find_faults([False], [False], [True], [FrameError(8, error, 22.0)])
    assert (bool(faults), bool(gaps)) == (fails, True)


@pytest.mark.slow
@pytest.mark.parametrize("has_evidence", [True, False], ids=["new", "as first released"])
def test_a_failure_outlasts_other_audits_and_is_inherited(
    oneiro, home, world, tmp_path, monkeypatch, has_evidence
):
    assert oneiro("audit", world, home / "fresh", *ONE)["failed"]
    if not has_evidence:
        (world / EVIDENCE_FILE).unlink()
    assert oneiro("audit", world, home / "fitted", "--episodes", 1, *ONE)["failed"]
    shutil.copyfile(world / "head.safetensors", world / "head.old.safetensors")
    other_rule = "--success.threshold", 0.9
    assert "failed its audit" in oneiro.refuses(*training(home, world), *other_rule)

    pay_now_and_then(monkeypatch.setattr)
    oneiro("distill", world, home / "fitted", *DISTILLING, "--out", student := tmp_path / "student")
    assert "distilled from" in oneiro.refuses(*training(home, student))
    assert "distilled from" in oneiro("audit", student, home / "more", *ONE)["reasons"][0]


def test_a_few_clean_episodes_or_another_seed_do_not_end_a_failure():
    def audited(earlier, names, imagined):
        findings = Findings(SPEC, videos=0, tasks=TaskFindings(()))
        for name in names:
            real, errors = dot_episode(0, 2), (np.ones(1), np.full(1, 9.0))
            replay = Replay(real, real.frames[1:], name in imagined, *errors, True, {}, np.zeros(0))
            findings.add(0, str(name), replay, ())
        return findings.summarise(earlier, SuccessRule(), (), 0)

    first, kept = audited(evidence.Evidence(""), range(10), imagined=range(4))
    again, kept = audited(kept, range(12), imagined=())
    assert (first.failed, again.failed, again.false_success) == (True, True, 4 / 12)
    assert kept.faults(SuccessRule()) == first.reasons[:1]


def test_the_failure_of_a_read_only_world_model_is_kept_too(oneiro, home, world, monkeypatch):
    monkeypatch.setenv("ONEIRO_HOME", str(world.with_name("home")))
    write = evidence.write_document

    def refusing(path, *arguments):
        if path.is_relative_to(world):
            raise PermissionError(path)
        write(path, *arguments)

    monkeypatch.setattr(evidence, "write_document", refusing)
    assert oneiro("audit", world, home / "fresh", *ONE)["failed"]
    assert "failed its audit" in oneiro.refuses(*training(home, world))


@pytest.mark.slow
def test_one_rule_of_success_serves_every_command(oneiro, home, world, tmp_path, monkeypatch):
    rule, used, succeeds = {"frames": 3, "threshold": 0.6}, set(), imagined.succeeds
    assert oneiro(*training(home, world))["settings"]["success"] == rule
    assert oneiro("audit", world, home / "fresh", *ONE)["rule"] == rule
    monkeypatch.setattr(imagined, "succeeds", lambda seen, by: used.add(by) or succeeds(seen, by))
    pay_now_and_then(monkeypatch.setattr)
    oneiro("distill", world, home / "fitted", *DISTILLING, "--out", tmp_path / "student")
    assert used == {read_world_config(tmp_path / "student").success} == {SuccessRule(**rule)}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["video", "latent"])
def test_a_fit_knows_its_data_with_the_labels(oneiro, home, tiny_encoder, tmp_path, kind):
    root = shutil.copytree(home / "fitted", tmp_path / "episodes")
    latent = "--kind", "latent", "--encoder", tiny_encoder, "--steps", 1, "--critic-steps", 1, *ONE
    flags = (*TINY_WORLD, "--videos", 0) if kind == "video" else latent
    line = "fit", "world", root, *flags, "--out", tmp_path / "world", "--resume"
    oneiro(*line)
    oneiro(*line)
    (root / layout.FLAGS).write_text("".join(f"{n},{n % 2}\n" for n in range(20)))
    assert "(data: " in oneiro.refuses(*line)
