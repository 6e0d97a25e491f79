"""The DiT, the sampler and the training loss against the reference's vectors."""

from itertools import pairwise

import pytest
import torch
from bundles import manifest, vectors

from oneiro.backend.weights import load_module
from oneiro.integrations.wovr import released
from oneiro.workflows.bench.settings import sized_config
from oneiro.world_model.video import flow
from oneiro.world_model.video.config import DynamicsConfig, SamplerConfig
from oneiro.world_model.video.dit import DiT
from oneiro.world_model.video.model import part_builders


def wovr(**size):
    return DiT(released.dynamics_config(**size), (48, 16, 16), 7)


@pytest.fixture(scope="module")
def dit(folder):
    weights = folder / "dit_tiny.safetensors"
    tiny = load_module(lambda: wovr(width=64, heads=2, blocks=2, ffn=96), weights)
    return tiny.requires_grad_(False)


@pytest.mark.parametrize("first", [0, 2])
def test_forward(dit, folder, first):
    case = vectors(folder / "dit_forward.safetensors")
    velocity = dit(case["latents"], case["timestep"].expand(2), case["actions"], first)
    torch.testing.assert_close(velocity, case["velocity"][:, :, first:], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "part", "tasks"),
    [
        ("dit", "dynamics", False),
        ("vae", "codec", False),
        ("resnet_rm", "reward_model", False),
        ("taskemb_resnet_rm", "reward_model", True),
    ],
)
def test_full_size_names_and_shapes(folder, name, part, tasks):
    config = sized_config("released")
    if tasks:
        config = released.world_config(config.dynamics, config.codec.wan, released.GOAL_TASKS)
    with torch.device("meta"):
        tensors = part_builders(config)[part]().state_dict()
    stored = {n: list(t.shape) for n, t in tensors.items() if not n.startswith("latent_")}
    assert stored == manifest(folder, name)


@pytest.mark.parametrize("steps", [1, 3, 5])
def test_sampler_table(tables, steps):
    table, sigmas = tables["sampler"][str(steps)], flow.noise_levels(steps, 5.0)
    assert sigmas.tolist() == pytest.approx([*table["sigmas"], 0], abs=1e-7)
    assert (1000 * sigmas[:-1]).tolist() == pytest.approx(table["timesteps_fp32"], abs=1e-4)
    assert (1000 * sigmas[:-1]).bfloat16().tolist() == table["timesteps_bf16"]


def test_five_sampling_steps(dit, folder):
    case = vectors(folder / "rollout.safetensors")
    clean, expected = case["chunk0.latents"].split(2, dim=2)
    actions, noise = case["chunk0.action_window"], case["noise"][:, :, 2:]
    new = flow.sample(dit, clean, actions, noise, SamplerConfig(steps=5))
    torch.testing.assert_close(new, expected, atol=1e-4, rtol=0)


def test_training_table(dit, folder, tables):
    case = vectors(folder / "dit_forward.safetensors")
    window, noise = case["latents"].split(1)
    sigmas, weights = flow.training_levels(5.0)
    assert sigmas[950].item() == pytest.approx(tables["training"]["context_sigma"])
    for row in tables["training"]["cases"]:
        level = row["index"]
        error = flow.flow_loss(
            dit, window, case["actions"][:1], noise, sigmas[[level]], sigmas[[950]]
        )
        found = sigmas[level].item(), weights[level].item(), (weights[level] * error).item()
        assert found == pytest.approx((row["sigma"], row["weight"], row["loss"]), rel=1e-4)


def test_predicting_the_clean_latent_follows_the_same_path_as_velocity():
    target, noise = torch.randn(2, 1, 3, 2, 2, 2, generator=torch.Generator().manual_seed(0))
    seen = []

    class Oracle:
        config = DynamicsConfig(prediction="clean")

        def given(self, actions):
            return lambda latents, _, first: seen.append(latents[:, :, first:]) or target

    result = flow.sample(Oracle(), torch.zeros_like(noise), None, noise, SamplerConfig(steps=4))
    torch.testing.assert_close(result, target)
    for latents, (sigma, _) in zip(seen, pairwise(flow.noise_levels(4, 5.0)), strict=True):
        torch.testing.assert_close(latents, (1 - sigma) * target + sigma * noise)
