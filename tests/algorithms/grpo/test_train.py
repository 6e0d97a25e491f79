"""`train`, in a barely trained world whose head is replaced by simple rules."""

import json
import os
import shutil
import signal

import numpy as np
import pytest
import torch
from paying import pays_pushing
from safetensors.torch import load_file
from scenes import make_policy
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from oneiro.algorithms.grpo.update import Grpo
from oneiro.backend.noise import RowNoise
from oneiro.core.interfaces import Observation
from oneiro.policies.config import MiniSize, PolicyConfig
from oneiro.policies.mini import MiniPolicy
from oneiro.runs.folder import RunFolder
from oneiro.world_model.video.model import World


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def test_missing_inputs_are_named_before_weights_load(oneiro, starter, tmp_path):
    from oneiro.envs.tabletop.spec import SPEC as TABLETOP

    MiniPolicy(PolicyConfig("mini", TABLETOP, MiniSize(chunk=10))).save(tmp_path / "policy")
    world = shutil.copytree(starter / "world", tmp_path / "world")
    for path in tmp_path.rglob("*.safetensors"):
        path.unlink()
    message = oneiro.refuses(
        "train", "--policy", tmp_path / "policy", "--world", world, "--out", tmp_path / "run"
    )
    assert "camera wrist" in message
    assert "robot state" in message
    assert "fit world --state" in message
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("chunk", "run"), [(10, 8), (5, 4)])
def test_only_the_actions_that_run_are_credited(oneiro, train, head, tmp_path, chunk, run):
    head(pays_pushing)
    make_policy(chunk).save(tmp_path / "policy")
    oneiro(*train, "--out", tmp_path / "run", "--iterations", 2)
    assert f"runs {run} of the policy's {chunk} actions" in oneiro.err
    before, after = (
        load_file(tmp_path / folder / "model.safetensors")["trunk.4.weight"].view(chunk, -1)
        for folder in ("policy", "run/policy")
    )
    assert (before != after).any(dim=1).tolist() == [step < run for step in range(chunk)]


def test_the_log_probability_is_the_density_of_the_shared_draw():
    policy, rows = make_policy(), np.arange(5)
    seen = Observation(rows, torch.zeros(5, 1, 16, 16, 3, dtype=torch.uint8), None, ("go",) * 5)
    _, trace = policy.sample(seen, 8, RowNoise(3, 5, torch.device("cpu")))
    deviation = policy.exploration * torch.tensor([1.0, 4.0])
    offsets = RowNoise(3, 5, torch.device("cpu")).normal(rows, 1, 2) * deviation
    torch.testing.assert_close(trace["sampled"], torch.tensor(policy.act(seen)) + offsets)
    expected = torch.distributions.Normal(0, deviation).log_prob(offsets[:, 0])
    torch.testing.assert_close(policy.log_prob(trace).sum(dim=1), expected)


def test_groups_of_one_are_refused(oneiro, train, tmp_path):
    assert "at least 2" in oneiro.refuses(*train, "--out", tmp_path / "run", "--grpo.group-size", 1)


@pytest.mark.parametrize("success", [0, 1])
def test_equal_rewards_leave_weights_and_optimiser_untouched(
    oneiro, train, head, tmp_path, success
):
    run = RunFolder(tmp_path / "run")
    head(pays_pushing)
    oneiro(*train, "--out", run.path, "--iterations", 1)  # So that Adam has momentum to misuse.
    head(lambda rows, _: np.full(len(rows), success))
    oneiro(*train, "--out", run.path, "--iterations", 3, "--resume")
    for name in ("model.safetensors", "trainer/optimizer.safetensors"):
        first, last = ((run.checkpoints / n / name).read_bytes() for n in ("000001", "000003"))
        assert first == last


def test_a_nan_reward_stops_the_run_and_names_the_rollout(oneiro, train, head, tmp_path):
    head(lambda rows, _: np.where(rows == 6, np.nan, rows % 2))
    message = oneiro.refuses(*train, "--out", tmp_path / "run")
    assert "Rollout 6 (group 1) of iteration 1" in message
    assert not (tmp_path / "run/policy").exists()


def test_a_policy_that_never_succeeds_stops_early_with_advice(oneiro, train, head, tmp_path):
    head(lambda rows, _: np.zeros(len(rows)))
    message = oneiro.refuses(*train, "--out", tmp_path / "run", "--iterations", 1000)
    assert "0% useful groups" in message
    assert "--keyframe-share" in message
    assert RunFolder(tmp_path / "run").read_metrics()[-1]["iteration"] == 8


def test_finished_episodes_stop_costing_compute(oneiro, train, head, tmp_path, monkeypatch):
    head(lambda rows, _: rows % 2 == 0)
    generate, batches = World.generate, []
    monkeypatch.setattr(
        World, "generate", lambda w, *a: batches.append(len(a[0])) or generate(w, *a)
    )
    oneiro(*train, "--out", tmp_path / "run", "--iterations", 1)
    assert batches[3:6] == [12, 6, 6]  # Before and after come the looks.
    assert RunFolder(tmp_path / "run").read_metrics()[-1]["imagined/frames"] == 24 * 8
    for shown in ("rollout", "update", "useful frames/s", "left"):
        assert shown in oneiro.err


@pytest.mark.slow
def test_resuming_is_exact_and_skips_a_half_written_checkpoint(oneiro, train, head, tmp_path):
    head(pays_pushing)
    whole, parts = RunFolder(tmp_path / "whole"), RunFolder(tmp_path / "parts")
    flags = *train, "--keyframe-share", 0.5, "--seed", 3, "--grpo.decay", 1, 4
    oneiro(*flags, "--out", whole.path, "--iterations", 4)
    oneiro(*flags, "--out", parts.path, "--iterations", 2)
    assert weights(parts.policy) != weights(whole.policy)
    torn = shutil.copytree(parts.checkpoints / "000002", parts.checkpoints / "000003")
    (torn / "model.safetensors").write_bytes(weights(torn)[:100])
    with parts.metrics.open("a") as log:
        log.write(json.dumps(whole.read_metrics()[3]) + '\n{"format": "onei')
    (events,) = parts.tensorboard.iterdir()  # Read in the order of names, which hold the second.
    events.rename(events.with_name("events.out.tfevents.0"))

    oneiro("train", "--out", parts.path, "--iterations", 4, "--resume")  # The run knows the rest.
    assert f"Skipping the incomplete checkpoint {torn}" in oneiro.err
    assert weights(parts.policy) == weights(whole.policy)
    name = "000004/trainer/optimizer.safetensors"
    assert (parts.checkpoints / name).read_bytes() == (whole.checkpoints / name).read_bytes()
    curves = [[row.get("train/loss") for row in run.read_metrics()] for run in (whole, parts)]
    assert curves[0] == curves[1]
    board = EventAccumulator(str(parts.tensorboard)).Reload()
    assert [event.step for event in board.Scalars("imagined/return")] == [1, 2, 3, 4]


def test_ctrl_c_finishes_the_iteration_and_saves(oneiro, train, head, tmp_path, monkeypatch):
    head(pays_pushing)
    update = Grpo.update

    def interrupted(self, experience, iteration, *rest):
        if iteration == 3:
            os.kill(os.getpid(), signal.SIGINT)
        return update(self, experience, iteration, *rest)

    monkeypatch.setattr(Grpo, "update", interrupted)
    assert oneiro.call(*train, "--out", tmp_path / "run") == 130
    assert oneiro("inspect", tmp_path / "run")["checkpoints"] == ["000003"]


@pytest.mark.slow
def test_a_run_is_neither_overwritten_nor_resumed_as_another(oneiro, train, head, tmp_path):
    head(pays_pushing)
    flags = *train, "--out", tmp_path / "run", "--iterations", 1
    oneiro(*flags)
    kept = weights(tmp_path / "run/policy")
    assert "--resume" in oneiro.refuses(*flags)
    assert "grpo.rate" in oneiro.refuses(*flags, "--resume", "--grpo.rate", 0.1)
    assert "overwritten" in oneiro.refuses(
        *flags, "--overwrite", "--policy", tmp_path / "run/policy"
    )
    assert weights(tmp_path / "run/policy") == kept
    oneiro(*flags, "--overwrite", "--seed", 1)
    assert weights(tmp_path / "run/policy") != kept


@pytest.mark.slow
def test_hours_end_a_run_and_old_checkpoints_go(oneiro, train, head, tmp_path):
    head(pays_pushing)
    assert oneiro(*train, "--out", tmp_path / "a", "--hours", 1e-9)["iterations"] == 1
    every = "--checkpoint-every", 1, "--keep-checkpoints", 2
    oneiro(*train, "--out", tmp_path / "b", "--iterations", 4, *every)
    assert oneiro("inspect", tmp_path / "b")["checkpoints"] == ["000003", "000004"]


def test_resuming_accepts_the_same_switches_but_never_restarts_a_finished_run(
    oneiro, train, head, tmp_path
):
    head(pays_pushing)
    flags = *train, "--out", tmp_path / "run", "--resume", "--grpo.no-train-vision"
    oneiro(*flags, "--iterations", 1)
    oneiro(*flags, "--iterations", 2)
    kept = weights(tmp_path / "run/policy")
    (tmp_path / "run/checkpoints/000002/model.safetensors").write_text("torn")
    assert "000002" in oneiro.refuses("inspect", tmp_path / "run")
    shutil.rmtree(tmp_path / "run/checkpoints")
    assert "no checkpoint" in oneiro.refuses(*flags, "--iterations", 3)
    assert weights(tmp_path / "run/policy") == kept


def test_evaluations_at_the_same_time_get_folders_of_their_own(tmp_path):
    run = RunFolder(tmp_path)
    with run.new_evaluation() as first, run.new_evaluation() as second:
        assert (first.name, second.name, run.saved_evaluations()) == ("001", "002", [])
    assert list(run.evaluations.iterdir()) == []


def test_the_horizon_ends_episodes_and_rules_out_later_keyframes(
    oneiro, train, head, dots, tmp_path
):
    head(lambda rows, _: rows == 0)
    oneiro("keyframes", dots, "--out", tmp_path / "starts", "--lead", 0)  # All lie at step 8.
    flags = *train, "--starts", tmp_path / "starts", "--iterations", 1, "--horizon", 8
    oneiro(*flags, "--out", tmp_path / "run")
    assert RunFolder(tmp_path / "run").read_metrics()[-1]["imagined/frames"] == 12 * 8
    message = oneiro.refuses(*flags, "--out", tmp_path / "late", "--keyframe-share", 0.5)
    assert "no keyframes within the horizon" in message


def test_each_rollout_sees_pixel_noise_of_its_own(oneiro, train, head, tmp_path, monkeypatch):
    head(pays_pushing)
    inputs, differs = MiniPolicy._inputs, []

    def watched(policy, seen):
        if len(seen.rows) == 12 and not differs:  # A group's first frames.
            differs.append((seen.frames[0].float() - seen.frames[1].float()).abs().mean().item())
        return inputs(policy, seen)

    monkeypatch.setattr(MiniPolicy, "_inputs", watched)
    found = []
    for level in (0, 8):
        oneiro(
            *train, "--out", tmp_path / str(level), "--iterations", 1, "--grpo.pixel-noise", level
        )
        found.append(differs.pop())
    assert found[0] == 0 < 3 < found[1] < 10
