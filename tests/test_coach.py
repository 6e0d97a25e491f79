"""A coach: it reads a world's points, trains in the policy's place, and teaches the policy."""

import json
import signal
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from test_improve import write_recipe

from oneiro.backend.weights import CPU
from oneiro.core.errors import OneiroError
from oneiro.core.files import fingerprint
from oneiro.core.interfaces import Observation
from oneiro.core.recipes import read_recipe
from oneiro.episodes.corpus import Corpus
from oneiro.episodes.starts import Starts
from oneiro.evaluation.rounds import ImproveFolder
from oneiro.fitting import imitation
from oneiro.fitting.coaching import clone_coach, teach_policy
from oneiro.fitting.settings import CoachSettings, TeachingSettings
from oneiro.policies.loading import load_policy
from oneiro.policies.mini import MiniPolicy
from oneiro.training.run_folder import RunFolder
from oneiro.workflows.improve import round as rounds
from oneiro.workflows.improve.resuming import begun_with
from oneiro.world.coach_env import CoachEnv
from oneiro.world.config import SuccessRule
from oneiro.world.env import ImaginedEnv
from oneiro.world.imagination import Imagination
from oneiro.world.loading import load_world

pytest.importorskip("mujoco", reason="needs the MuJoCo simulator")

COACHED = "[coach]\nsteps = 150\nbatch = 64\nteach = { steps = 2, batch = 4 }\n"


@pytest.fixture(scope="module")
def episodes(oneiro, starter, tmp_path_factory):
    out = tmp_path_factory.mktemp("coached") / "episodes"
    flags = "--episodes", 6, "--cameras", "front", "--frames", "png", "--workers", 1
    oneiro("collect", "tabletop", "--policy", starter / "baseline", *flags, "--out", out)
    return out


@pytest.fixture(scope="module")
def coach(episodes, starter):
    out, settings = episodes.with_name("coach"), CoachSettings(steps=200, batch=64, every=8)
    clone_coach([episodes], starter / "world", starter / "baseline", settings, out, CPU)
    return out


def test_a_coach_meets_the_points_of_the_frames_that_a_policy_would_see(starter):
    world, starts = (
        load_world(starter / "world", CPU),
        Starts(starter / "world/starts").take([0, 1]),
    )
    envs = [
        CoachEnv(Imagination(world), SuccessRule(), None, noise=0),
        ImaginedEnv(Imagination(world), SuccessRule()),
    ]
    actions = torch.tensor([0.5, -0.5, -0.3, -1]).expand(2, 8, 4)
    firsts = [env.reset(starts) for env in envs]
    coached, drawn = (env.step(actions).observation for env in envs)
    codec = world.codec
    for points, pictures in (firsts, (coached, drawn)):
        assert points.frames.shape[:2] == (2, 0)
        places = points.state * codec.latent_scale.flatten() + codec.latent_mean.flatten()
        redrawn = (codec.draw(places.unflatten(1, (-1, 2))).clamp(-1, 1) + 1) * 127.5
        most = 4 if points is firsts[0] else 0.5  # The first frame is a real one.
        assert (redrawn - pictures.frames[:, 0]).abs().mean() < most
    assert (coached.state - firsts[0].state).abs().max() > 0.3


def test_the_noise_on_the_points_follows_the_seed(starter):
    world, starts = load_world(starter / "world", CPU), Starts(starter / "world/starts").take([0])
    env = CoachEnv(Imagination(world), SuccessRule(), None, noise=0.2)
    first, again, other = (env.reset(starts, 64, seed).state for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert first.std(dim=0).mean() == pytest.approx(0.2, rel=0.05)


def test_a_coach_begins_as_a_clone_of_the_successes(coach, episodes, starter):
    world, policy = load_world(starter / "world", CPU), load_policy(coach, CPU)
    corpus = Corpus([episodes], ("front",))
    won = [episode for episode in corpus.stream(range(len(corpus))) if episode.succeeded]
    frames = torch.tensor(np.concatenate([episode.frames[:24:8] for episode in won]))
    recorded = np.concatenate([episode.actions[:24].reshape(3, 8, -1) for episode in won])
    points = world.encode(frames[:, None])[:, :, 0, 0, 0]
    seen = Observation(
        np.arange(len(frames)), frames[:, :0], points, (won[0].instruction,) * len(frames)
    )
    assert (
        np.abs(policy.act(seen) - recorded).mean()
        < 0.25 * np.abs(recorded - recorded.mean((0, 1))).mean()
    )


def test_a_policy_learns_its_coachs_actions_and_not_the_recorded_ones(
    coach, episodes, starter, tmp_path
):
    stubborn, wanted = load_policy(coach, CPU), [0.7, -0.4, 0.2, 3.0]
    stubborn.trunk[-1].weight.data.zero_()
    stubborn.trunk[-1].bias.data.copy_(torch.tensor(wanted).repeat(8))
    stubborn.config = replace(stubborn.config, seen_scenes=("tabletop:7",))
    stubborn.save(tmp_path / "coach")
    folders = starter / "world", tmp_path / "coach", starter / "baseline"
    settings = TeachingSettings(steps=120, batch=8)
    teach_policy([episodes], *folders, settings, tmp_path / "taught", CPU)
    taught, (episode,) = load_policy(tmp_path / "taught", CPU), Corpus([episodes], ()).stream([0])
    seen = Observation(np.arange(3), episode.frames[:24:8], None, (episode.instruction,) * 3)
    assert np.abs(taught.act(seen) - np.clip(wanted, -1, 1)).mean() < 0.05
    baseline = load_policy(starter / "baseline", CPU).config
    assert taught.config == replace(baseline, seen_scenes=("tabletop:7",))


def test_teaching_that_is_interrupted_goes_on_where_it_was(
    coach, episodes, starter, tmp_path, monkeypatch
):
    steps, real_loss = [], MiniPolicy.cloning_loss

    def counted(*arguments):
        steps.append(1)
        if len(steps) == 4:
            signal.raise_signal(signal.SIGINT)
        return real_loss(*arguments)

    monkeypatch.setattr(MiniPolicy, "cloning_loss", counted)
    given = [episodes], starter / "world", coach, starter / "baseline"
    teach = partial(teach_policy, *given, TeachingSettings(steps=10, batch=2), tmp_path / "taught")
    with pytest.raises(KeyboardInterrupt):
        teach(CPU)
    assert not (tmp_path / "taught").exists()
    teach(CPU)
    assert len(steps) == 10
    assert [path.name for path in tmp_path.iterdir()] == ["taught"]


@pytest.mark.slow
def test_a_coach_reads_both_cameras_and_trains_under_a_safety_budget(oneiro, starter, tmp_path):
    world, policy, episodes = starter / "safe/world", starter / "safe/baseline", tmp_path / "shown"
    flags = "--episodes", 2, "--frames", "png", "--workers", 1
    oneiro("collect", "tabletop", "--policy", "expert", *flags, "--out", episodes)
    clone_coach([episodes], world, policy, CoachSettings(steps=20), tmp_path / "coach", CPU)
    assert len(load_policy(tmp_path / "coach", CPU).spec.state) == 2 * 2 * 24
    flags = "--iterations", 1, "--grpo.groups", 2, "--eval.episodes", 2, "--safety-budget", 0.2
    run = RunFolder(tmp_path / "run")
    oneiro("train", "--policy", tmp_path / "coach", "--world", world, *flags, "--out", run.path)
    assert "imagined/unsafe" in run.read_metrics()[-1]
    settings = TeachingSettings(steps=2, batch=2)
    teach_policy([episodes], world, run.policy, policy, settings, tmp_path / "taught", CPU)
    assert load_policy(tmp_path / "taught", CPU).spec == load_policy(policy, CPU).spec


def test_frames_that_would_not_fit_in_memory_are_refused(
    coach, episodes, starter, tmp_path, monkeypatch
):
    monkeypatch.setattr(imitation, "MAX_FRAME_BYTES", 1000)
    folders = starter / "world", coach, starter / "baseline"
    with pytest.raises(OneiroError, match=r"Raise coach\.teach\.every"):
        teach_policy([episodes], *folders, TeachingSettings(), tmp_path / "taught", CPU)


def test_a_coach_is_refused_outside_its_own_world(oneiro, coach, starter, tmp_path):
    assert "is a coach" in oneiro.refuses("eval", "tabletop", "--policy", coach)
    in_world = "--world", starter / "world"
    assert "is a coach" in oneiro.refuses("eval", *in_world, "--policy", coach)
    line = "train", "--policy", coach, "--world", starter / "safe/world", "--out", tmp_path / "run"
    assert "another world" in oneiro.refuses(*line)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ("[distill]", "does not go with [distill]"),
        ('[train]\neval = { env = "tabletop" }', "does not go with train.eval.env"),
        ("[fit]\nrobot = { chunk = 4 }", "only 4 of the policy's 8"),
        ("noise = -1.0", "noise"),
    ],
)
def test_what_a_coach_cannot_do_is_refused_before_any_episode(
    oneiro, starter, tmp_path, changes, expected
):
    recipe = write_recipe(tmp_path, starter / "world", COACHED + changes)
    assert expected in oneiro.refuses("improve", recipe, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_run_from_before_its_recipe_had_a_coach_goes_on_without_one(tmp_path):
    run = ImproveFolder(tmp_path)
    stored = {"settings": {"rounds": 2}, "inputs": {}, "device": ""}
    run.record.write_text(json.dumps({"format": "oneiro.improve", "format_version": 1} | stored))
    assert read_recipe("libero-spatial-0", "improve")[1]["coach"] is not None
    assert read_recipe("libero-spatial-0", "improve", begun_with(run))[1]["coach"] is None


@pytest.mark.slow
def test_a_round_measures_the_taught_policy_and_resumes_at_the_teaching(
    oneiro, starter, tmp_path, monkeypatch
):
    changes = "rounds = 1\nbudget = 70\ntrain = { ignore_audit = true, grpo = { groups = 16 } }\n"
    recipe = write_recipe(tmp_path, starter / "world", changes + COACHED)
    line = "improve", recipe, "--out", tmp_path / "run", "--workers", 1
    run = ImproveFolder(tmp_path / "run")
    folder = run.round(1)

    def cut_short(*_, **__):
        raise OneiroError("cut short")

    with monkeypatch.context() as patch:
        patch.setattr(rounds, "teach_policy", cut_short)
        assert "cut short" in oneiro.refuses(*line)
    trained = fingerprint(folder.train.policy)
    assert trained != fingerprint(folder.coach)
    oneiro(*line, "--resume")
    assert "cloning a coach" not in oneiro.err
    assert fingerprint(folder.train.policy) == trained

    (result,) = run.finished_rounds()
    assert result.candidate == "taught"
    assert result.imagined.success == folder.train.read_metrics()[-1]["imagined/success"]
    measured = json.loads((folder.evaluation / "result.json").read_text())
    assert measured["fingerprint"] == fingerprint(folder.taught)
    assert "imagined scores are the coach" in run.report.read_text()
