"""The KL term, and the runs that were stored when it was too small."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from paying import pay_now_and_then

from oneiro.policies.flow_sde import step_log_prob
from oneiro.rl.losses import chunk_kl, kl_estimate
from oneiro.training.run_folder import RunFolder


@given(st.sampled_from([1, 4, 16]), st.booleans(), st.floats(0.05, 0.25))
def test_it_is_the_kl_of_the_chunk_whatever_its_length_and_its_noise(steps, shared, shift):
    generator = torch.Generator().manual_seed(0)
    draws = torch.randn(8000, 1 if shared else steps, 2, generator=generator).expand(-1, steps, -1)
    new, old = (
        step_log_prob(draws, torch.full_like(draws, mean), torch.ones(1, 1, 1), shared)
        for mean in (0.0, shift)
    )
    truth = shift**2 / 2 * (1 if shared else steps)
    assert chunk_kl(new, old).mean() == pytest.approx(truth, rel=0.08)


@pytest.mark.parametrize("shift", [0.5, 2.0, 5.0])
def test_its_pull_grows_with_the_distance_from_the_start(shift):
    mean = torch.tensor(shift, requires_grad=True)
    draws = shift + torch.randn(20_000, 1, 1, generator=torch.Generator().manual_seed(0))
    new, old = (
        step_log_prob(draws.expand(-1, 8, 1), centre.expand(1, 8, 1), torch.ones(1, 1, 1), True)
        for centre in (mean, torch.tensor(0.0))
    )
    (kl := chunk_kl(new, old).mean()).backward()
    assert (kl.item(), mean.grad.item()) == pytest.approx((shift**2 / 2, shift), rel=0.1)


@pytest.mark.parametrize("flags", [(), ("--grpo.kl", 32)], ids=["alone", "with its flag again"])
def test_a_stored_run_goes_on_as_it_trained(oneiro, train, tmp_path, monkeypatch, flags):
    pay_now_and_then(monkeypatch.setattr)
    line = *train, "--grpo.kl", 32, "--grpo.rate", 3e-3
    with monkeypatch.context() as patch:
        patch.setattr("oneiro.rl.grpo.chunk_kl", lambda new, old: kl_estimate(new, old, "k3"))
        oneiro(*line, "--iterations", 3, "--out", tmp_path / "whole")
        oneiro(*line, "--iterations", 2, "--out", run := tmp_path / "stored")
    record = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(record | {"format_version": 1}))

    oneiro("train", "--out", run, "--resume", "--iterations", 3, *flags)
    assert RunFolder(run).read().settings["grpo"]["kl"] == 32 / 8**2
    before, now = (RunFolder(tmp_path / name).read_metrics()[-1] for name in ("whole", "stored"))
    assert before["train/kl_to_start"] > 0
    assert now["train/kl_to_start"] == pytest.approx(8**2 * before["train/kl_to_start"], rel=0.25)
    oneiro("train", "--out", run, "--resume", "--iterations", 4, *flags)
    assert RunFolder(run).read().settings["grpo"]["kl"] == 32 / 8**2


@pytest.mark.parametrize("recipe", ["wovr", "codeworld-safe"])
def test_the_references_rules_stay_as_presets(recipe):
    from oneiro.core.recipes import read_recipe

    grpo = read_recipe(recipe, "train")[1]["grpo"]
    assert (grpo["kl"], grpo["deviation_floor"]) == (0, 0)
