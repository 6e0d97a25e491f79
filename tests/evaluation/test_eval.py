import shutil
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import pytest
import torch

from oneiro.policies.loading import load_policy

pytest.importorskip("mujoco", reason="needs the MuJoCo simulator")

from scenes import DOT_ENV, DotSimulator

from oneiro import OneiroError
from oneiro.core.interfaces import Scene
from oneiro.data.dataset import Dataset
from oneiro.envs.real import RealEnv
from oneiro.workflows.starter import COLLECTION_SEED


@pytest.mark.slow
def test_a_paired_evaluation_is_saved_with_its_protocol_and_videos(oneiro, starter, tmp_path):
    players = "--policy", "expert", "--baseline", starter / "baseline"
    out = tmp_path / "result"
    result = oneiro("eval", "tabletop", *players, "--episodes", 24, "--videos", 2, "--out", out)
    assert result["verdict"] == "better"
    for score in (result, result["baseline"]):
        assert (score["source"], score["episodes"], len(score["outcomes"])) == ("measured", 24, 24)
        assert score["success"] == pytest.approx(np.mean(score["outcomes"]))
        assert score["protocol"]["versions"].keys() == {"mujoco", "scene"}
    videos = sorted((out / "videos").iterdir())
    assert [path.name.rsplit("-", 1)[0] for path in videos] == [
        f"00{scene}-{role}" for scene in (0, 1) for role in ("baseline", "policy")
    ]
    with av.open(str(videos[0])) as video:
        assert len(list(video.decode(video=0))) >= 24
    assert oneiro("compare", out, out)["verdict"] == "inconclusive"


@pytest.mark.slow
def test_outcomes_are_those_of_collect_with_any_number_of_workers(oneiro, starter, tmp_path):
    scenes = "tabletop", "--policy", starter / "baseline", "--episodes", 14, "--seed", 8
    one, three = (oneiro("eval", *scenes, "--workers", workers) for workers in (1, 3))
    assert one == three
    assert "verdict" not in one
    oneiro("collect", *scenes, "--out", tmp_path, "--frames", "png", "--workers", 1)
    recorded = [int(e.succeeded) for e in Dataset(tmp_path).stream(range(14), cameras=())]
    assert one["outcomes"] == recorded
    assert set(recorded) == {0, 1}


def test_resuming_a_finished_evaluation_plays_nothing_and_refuses_other_settings(
    oneiro, starter, tmp_path, monkeypatch
):
    policy, out = shutil.copytree(starter / "baseline", tmp_path / "policy"), tmp_path / "out"
    line = "eval", "tabletop", "--episodes", 2, "--videos", 0, "--workers", 1, "--out", out
    first = oneiro(*line, "--policy", policy, "--resume")
    monkeypatch.setattr(RealEnv, "reset", None)
    moved = policy.rename(tmp_path / "moved")
    assert oneiro(*line, "--policy", moved, "--resume") == first
    for changed, flags in {
        "episodes: 2 against 3": ("--policy", moved, "--episodes", 3),
        "policy.fingerprint: ": ("--policy", "expert"),
        "baseline.fingerprint: ": ("--policy", moved, "--baseline", "expert"),
    }.items():
        assert changed in oneiro.refuses(*line, *flags, "--resume")
    assert "--resume to continue" in oneiro.refuses(*line, "--policy", moved)
    config = moved / "policy.json"
    config.write_text(config.read_text().replace('"front"', '"wrist"'))
    assert "policy.cameras" in oneiro.refuses(*line, "--policy", moved, "--resume")


@pytest.fixture
def evaluating(oneiro, tmp_path, monkeypatch):
    """Runs `eval` into one folder. With `breaks`, that function of it fails."""

    def fail(*given, **options):
        raise OneiroError("It broke.")

    def run(*flags, breaks=None, call=oneiro):
        line = "eval", "tabletop", "--videos", 0, "--workers", 1, "--out", tmp_path / "e"
        with monkeypatch.context() as patched:
            if breaks:
                patched.setattr(f"oneiro.evaluation.real.evaluate.{breaks}", fail)
            return (oneiro.refuses if breaks else call)(*line, "--episodes", 2, *flags)

    return run


@pytest.mark.parametrize("has_request", [True, False])
@pytest.mark.parametrize("breaks", ["play_scenes", "pool"])
def test_an_interrupted_overwrite_is_resumed_in_place_of_the_earlier_result(
    evaluating, tmp_path, breaks, has_request
):
    assert evaluating("--policy", "expert")["success"] == 1
    if not has_request:
        (tmp_path / "e/request.json").unlink()
    evaluating("--policy", "random", "--overwrite", breaks=breaks)
    assert evaluating("--policy", "random", "--resume")["success"] == 0
    assert [path.name for path in tmp_path.iterdir()] == ["e"]


def test_an_abandoned_overwrite_lets_no_other_command_replace_the_result(oneiro, evaluating):
    first = evaluating("--policy", "expert")
    evaluating("--policy", "random", "--overwrite", breaks="pool")
    other = "--policy", "expert", "--seed", 9, "--resume"
    assert "seed: " in evaluating(*other, call=oneiro.refuses)
    assert evaluating("--policy", "expert", "--resume") == first


@pytest.mark.parametrize("breaks", [None, "pool"])
def test_an_overwrite_that_played_nothing_still_forgets_the_old_outcomes(evaluating, breaks):
    evaluating("--policy", "expert", breaks=breaks)
    evaluating("--policy", "expert", "--overwrite", breaks="play_scenes")
    said = evaluating("--policy", "expert", "--resume", breaks="play_scenes")
    assert "It broke." in said
    assert "had finished" not in said


def test_the_same_weights_with_another_camera_play_their_episodes_again(
    evaluating, starter, tmp_path
):
    policy = shutil.copytree(starter / "baseline", tmp_path / "policy")
    evaluating("--policy", policy, breaks="pool")
    assert "2 episodes had" in evaluating("--policy", policy, "--resume", breaks="play_scenes")
    config = policy / "policy.json"
    config.write_text(config.read_text().replace('"front"', '"wrist"'))
    assert "had finished" not in evaluating("--policy", policy, "--resume", breaks="play_scenes")


@pytest.mark.slow
def test_scenes_that_trained_the_world_are_flagged(oneiro, short_run, tmp_path):
    flags = "eval", "tabletop", "--policy", short_run / "policy", "--episodes", 1, "--workers", 1
    (warning,) = oneiro(*flags, "--seed", COLLECTION_SEED, "--out", tmp_path / "a")["warnings"]
    assert "Use another --seed" in warning
    assert oneiro(*flags, "--seed", 1, "--out", tmp_path / "b")["warnings"] == []


@pytest.mark.slow
def test_a_runs_policy_is_saved_in_that_run(oneiro, short_run, tmp_path):
    run = shutil.copytree(short_run, tmp_path / "run")
    result = oneiro("eval", "tabletop", "--policy", run / "checkpoints/000002", "--episodes", 1)
    assert Path(result["saved_to"]) == run / "evaluations/002"
    assert oneiro("inspect", run)["evaluations"].keys() == {"001", "002"}


class DyingSimulator(DotSimulator):
    def step(self, action):
        raise SystemExit(3)


@pytest.mark.slow
def test_a_worker_that_dies_is_an_error_and_no_failure():
    with closing(RealEnv(replace(DOT_ENV, make_simulator=DyingSimulator), workers=2)) as env:
        env.reset([Scene(0, 0), Scene(0, 1)])
        with pytest.raises(OneiroError, match="ended unexpectedly"):
            env.step(np.zeros((2, 8, 2)))


def test_a_nan_action_names_its_episode():
    with closing(RealEnv(DOT_ENV)) as env:
        env.reset([Scene(0, 4), Scene(0, 7)])
        with pytest.raises(OneiroError, match="episode 7"):
            env.step(np.stack([np.zeros((8, 2)), np.full((8, 2), np.nan)]))


@pytest.mark.slow
def test_imagined_scores_rank_checkpoints_but_give_no_verdict(oneiro, starter, short_run, tmp_path):
    still = load_policy(starter / "baseline", torch.device("cpu")).requires_grad_(False)
    for weight in still.trunk[-1].parameters():
        weight.zero_()
    still.save(tmp_path / "still")
    words = "eval", "--world", starter / "world", "--policy", short_run, "--episodes", 20
    found = oneiro(*words, "--baseline", tmp_path / "still")
    best, worst = found["ranking"]
    assert (best["policy"], worst["policy"]) == (
        str(short_run / "checkpoints/000002"),
        str(tmp_path / "still"),
    )
    assert best["imagined_success"] > worst["imagined_success"] == 0
    assert (found["source"], found["episodes"], found["warnings"]) == ("imagined", 20, [])
    assert not {"verdict", "success"} & found.keys()
    (tmp_path / "imagined.json").write_text(oneiro.out)
    assert "not an Oneiro evaluation" in oneiro.refuses(
        "compare", *[tmp_path / "imagined.json"] * 2
    )
    assert "Leave out the environment" in oneiro.refuses(*words, "tabletop")
