"""Fitting a world with the Wan VAE, distilling it, and the fidelity report."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from safetensors.torch import load_file
from scenes import TINY_WORLD, WIDE_SPEC, dot_episode, widened, with_errors, write_dataset

from oneiro.algorithms.fitting import distill, distillation_data, stages
from oneiro.evaluation.audits.fidelity import agreement, fidelity_of_outcomes
from oneiro.integrations.wovr import released
from oneiro.policies.config import MiniSize, PolicyConfig
from oneiro.policies.mini import MiniPolicy
from oneiro.runs.folder import RunFolder
from oneiro.world_model.video.config import Agreement, CostErrors
from oneiro.world_model.video.loading import read_world_config
from oneiro.world_model.video.model import World

QUICK = (
    *("--codec-fit.steps", 2, "--dynamics-fit.steps", 2, "--head-fit.steps", 2, "--workers", 1),
    *("--rollouts", 12, "--fidelity-groups", 1, "--exploration", 0.5),
    *("--encoder-widths", 8, 8, "--decoder-widths", 8, 8),
)


def test_agreement_worked_by_hand():
    first = np.array([[1, 1, 0, 0], [1, 0, 0, 0], [1, 1, 1, 1]], bool)
    second = np.array([[1, 0, 0, 1], [1, 0, 0, 0], [0, 1, 1, 1]], bool)
    assert agreement(first, second) == Agreement(success=9 / 12, order=(1 + 3) / (4 + 3))


@given(arrays(bool, st.tuples(st.integers(1, 6), st.integers(2, 6))))
def test_a_copy_agrees_wholly_and_its_opposite_never(outcomes):
    mixed = (outcomes.any(axis=1) & ~outcomes.all(axis=1)).any()
    assert agreement(outcomes, outcomes) == Agreement(1, 1 if mixed else None)
    assert agreement(outcomes, ~outcomes) == Agreement(0, 0 if mixed else None)


@pytest.mark.parametrize(("wrong", "shortfalls"), [(0, 0), (3, 0), (4, 1), (6, 2)])
def test_a_student_may_trail_the_teachers_own_agreement_by_three_points(wrong, shortfalls):
    first = np.tile([True, False], (50, 1))
    student = first.copy()
    student[:wrong, 0] = False
    assert len(fidelity_of_outcomes(first, first, student).shortfalls) == shortfalls


def test_agreeing_that_nothing_succeeds_proves_nothing():
    nothing = np.zeros((64, 8), bool)
    (shortfall,) = fidelity_of_outcomes(nothing, nothing, nothing).shortfalls
    assert "only 0 pairs" in shortfall


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    episodes = [widened(dot_episode(n, 16, success_at=11 if n % 2 else None)) for n in range(12)]
    return write_dataset(tmp_path_factory.mktemp("wide") / "dataset", episodes, spec=WIDE_SPEC)


@pytest.fixture(scope="module")
def teacher(oneiro, wide):
    out = wide.with_name("teacher")
    wan = "--codec.kind", "wan", "--codec.wan.encoder-width", 4, "--codec.wan.decoder-width", 4
    sampler = "--sampler.steps", 3, "--dynamics.prediction", "velocity", "--codec.wan.channels", 8
    oneiro("fit", "world", wide, "--out", out, *TINY_WORLD, *wan, *sampler)
    oneiro("keyframes", wide, "--out", out / "starts")
    return out


@pytest.fixture
def coin(monkeypatch):
    """A barely trained head pays for everything or for nothing. This one depends on the noise."""

    def judge(self, window, frames, tasks):
        return (window[:, 0, -1, 0, :1] * 1000 % 1 > 0.7).float().expand(-1, 8)

    monkeypatch.setattr(World, "success", judge)


@pytest.mark.slow
def test_the_student_is_light_and_one_that_falls_short_is_marked(
    oneiro, teacher, wide, coin, tmp_path
):
    oneiro("fit", "policy", wide, "--out", tmp_path / "policy", "--steps", 2)
    flags = "--policy", tmp_path / "policy", "--out", tmp_path / "student", *QUICK
    fidelity = oneiro("distill", teacher, wide, *flags, "--dynamics-fit.rate", 1e-5)["fidelity"]
    before, after = (oneiro("inspect", world) for world in (teacher, tmp_path / "student"))
    assert (before["codec"], before["sampler"]["steps"]) == ("wan", 3)
    assert (after["codec"], after["sampler"]["steps"]) == ("light", 1)
    assert (after["starts"], after["fidelity"], after["held_out"]) == (
        before["starts"],
        fidelity,
        None,
    )
    assert fidelity["rollouts"] == 8  # Too few pairs to pass.
    old, new = (load_file(w / "dynamics.safetensors") for w in (teacher, tmp_path / "student"))
    torch.testing.assert_close(new, old, atol=1e-3, rtol=0)

    run = "--policy", tmp_path / "policy", "--out", tmp_path / "run", "--dry-run"
    oneiro("train", "--world", tmp_path / "student", *run)
    assert "falls short of its teacher" in " ".join(oneiro.err.split())
    config = json.loads((tmp_path / "student/world.json").read_text())
    config["fidelity"]["shortfalls"] = []
    (tmp_path / "student/world.json").write_text(json.dumps(config))
    oneiro("train", "--world", tmp_path / "student", *run)
    assert "falls short" not in oneiro.err


@pytest.mark.slow
def test_training_in_a_student_holds_violations_down_as_in_its_teacher(
    oneiro, teacher, wide, coin, tmp_path
):
    errors = (CostErrors("bump", 9, 1, 5, 1),)
    checked = with_errors(teacher, tmp_path / "teacher", *errors)
    oneiro("fit", "policy", wide, "--out", tmp_path / "policy", "--steps", 2)
    oneiro("distill", checked, wide, "--out", tmp_path / "student", *QUICK)
    assert read_world_config(tmp_path / "student").costs.errors == errors
    run = "--policy", tmp_path / "policy", "--out", tmp_path / "run", "--iterations", 1
    oneiro("train", "--world", tmp_path / "student", *run, "--grpo.groups", 1, "--eval.episodes", 2)
    assert "multiplier/bump" in RunFolder(tmp_path / "run").read_metrics()[-1]


@pytest.mark.slow
@pytest.mark.parametrize("going_on", [("--resume",), ("--overwrite", "--dynamics-fit.rate", 1e-4)])
def test_an_interrupted_distillation_keeps_the_teachers_rollouts(
    oneiro, teacher, wide, coin, tmp_path, monkeypatch, going_on
):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    flags = "distill", teacher, wide, "--out", tmp_path / "student", *QUICK
    with monkeypatch.context() as patch:
        patch.setattr(stages, "dynamics_loss", interrupt)
        assert oneiro.call(*flags) == 130
    assert "--resume" in oneiro.refuses(*flags)
    monkeypatch.setattr(distillation_data, "imagine_episodes", interrupt)
    assert oneiro(*flags, *going_on)["episodes"] == 11
    assert [path.name for path in tmp_path.iterdir()] == ["student"]


@pytest.mark.slow
def test_a_distillation_that_began_with_the_earlier_defaults_resumes_with_them(
    oneiro, teacher, wide, coin, tmp_path, monkeypatch
):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    flags = "distill", teacher, wide, "--out", tmp_path / "student", *QUICK
    with monkeypatch.context() as patch:
        patch.setattr(stages, "dynamics_loss", interrupt)
        assert oneiro.call(*flags, "--huber", "None", "--pure-noise-share", 0.9) == 130
    assert "huber" in oneiro.refuses(*flags, "--resume", "--huber", 0.2)
    settings = oneiro(*flags, "--resume")["settings"]
    assert (settings["huber"], settings["pure_noise_share"]) == (None, 0.9)


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "share"), [(1, 1), (2, 0.9)])
def test_a_student_learns_from_the_noise_that_its_sampler_meets(
    oneiro, teacher, wide, coin, tmp_path, steps, share
):
    flags = "--out", tmp_path / "student", *QUICK, "--sampler.steps", steps
    assert oneiro("distill", teacher, wide, *flags)["settings"]["pure_noise_share"] == share


@pytest.mark.slow
def test_imagining_stops_where_fitting_would_run_out_of_memory(
    oneiro, teacher, wide, dot_world, coin, tmp_path, monkeypatch
):
    monkeypatch.setattr(distillation_data, "CPU_GROUPS", 3)
    monkeypatch.setattr(distill, "MAX_LATENT_BYTES", 28 * 16 * 2 * (8 * 4 * 2))
    student = shutil.copytree(dot_world, tmp_path / "student")
    flags = "--out", student, *QUICK, "--rollouts", 10_000, "--overwrite"
    assert oneiro("distill", teacher, wide, *flags)["episodes"] == 22  # Of two batches of 12.
    assert oneiro("inspect", student)["starts"] == oneiro("inspect", teacher)["starts"]


@pytest.mark.slow
def test_a_teacher_that_pays_for_nothing_is_refused(oneiro, teacher, wide, tmp_path, monkeypatch):
    monkeypatch.setattr(World, "success", lambda self, window, *_: torch.zeros(len(window), 8))
    monkeypatch.setattr(distillation_data, "HOPELESS_ROLLOUTS", 50)
    flags = "--out", tmp_path / "student", *QUICK, "--rollouts", 10_000
    assert "None of the teacher's 64 rollouts" in oneiro.refuses("distill", teacher, wide, *flags)


@pytest.mark.slow
def test_distilling_needs_actions_and_spares_the_teacher(oneiro, teacher, wide, tmp_path):
    assert "--policy" in oneiro.refuses("distill", teacher, "--out", tmp_path / "student")
    assert "would be overwritten" in oneiro.refuses(
        "distill", teacher, wide, "--out", teacher, "--overwrite"
    )


@pytest.mark.slow
def test_a_bundle_and_a_policy_are_enough(oneiro, bundle, coin, tmp_path, monkeypatch):
    small = replace(released.LIBERO, height=32, width=32)
    monkeypatch.setattr(released, "LIBERO", small)
    monkeypatch.setattr(released, "MAX_STEPS", 16)
    goal = shutil.copytree(bundle, tmp_path / "goal")
    for number in range(8):
        shutil.copyfile(goal / "dataset/traj1.npy", goal / f"dataset/more{number}.npy")
    MiniPolicy(PolicyConfig("mini", small, MiniSize())).save(tmp_path / "policy")
    oneiro("distill", goal, "--policy", tmp_path / "policy", "--out", tmp_path / "student", *QUICK)
    found = oneiro("inspect", tmp_path / "student")
    assert (found["codec"], found["starts"]) == ("light", {"initial": 10, "keyframe": 1})
    assert found["sampler"] == {"steps": 1, "shift": 5.0, "bf16_timestep": True}


@pytest.mark.slow
def test_adapters_change_the_blocks_by_their_rank_and_nothing_else(
    oneiro, teacher, wide, coin, tmp_path
):
    adapters = "--adapter-rank", 1, "--dynamics-fit.rate", 0.05
    found = oneiro("distill", teacher, wide, "--out", tmp_path / "student", *QUICK, *adapters)
    assert found["adapter_rank"] == 1
    old, new = (load_file(w / "dynamics.safetensors") for w in (teacher, tmp_path / "student"))
    changes = {name: (new[name] - old[name]).float() for name in old}
    changed = {name for name, change in changes.items() if change.any()}
    assert changed == {n for n in old if n.startswith("blocks") and old[n].ndim == 2}
    first, second = torch.linalg.svdvals(changes["blocks.0.ffn.0.weight"])[:2]
    assert first > 20 * second


@pytest.mark.slow
def test_a_batch_is_halved_until_it_fits(oneiro, dots, tmp_path, monkeypatch):
    def greedy(world, store, how, ranks, batch):
        if batch > 5:
            raise torch.OutOfMemoryError
        return loss(world, store, how, ranks, batch)

    loss = stages.dynamics_loss
    monkeypatch.setattr(stages, "dynamics_loss", greedy)
    found = oneiro("fit", "world", dots, "--out", tmp_path / "w", *TINY_WORLD)
    assert found["dynamics"]["batch"] == 4
