"""The KL term."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from oneiro.algorithms.grpo.losses import chunk_kl
from oneiro.policies.flow_sde import step_log_prob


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


@pytest.mark.parametrize("recipe", ["wovr", "codeworld-safe"])
def test_the_references_rules_stay_as_presets(recipe):
    from oneiro.config.recipes import read_recipe

    grpo = read_recipe(recipe, "train")[1]["grpo"]
    assert (grpo["kl"], grpo["deviation_floor"]) == (0, 0)
