"""The DiT, the sampler and the training loss against the reference's vectors."""

import json
from itertools import pairwise

import pytest
import torch
from safetensors.torch import load_file

from oneiro.backend.weights import load_module
from oneiro.world import flow
from oneiro.world.config import DynamicsConfig, SamplerConfig
from oneiro.world.dit import DiT


def wovr(**size):
    config = DynamicsConfig(
        **size,
        time_features=256,
        prediction="velocity",
        learned_positions=False,
        memory_shortcut=False,
    )
    return DiT(config, (48, 16, 16), 7)


@pytest.fixture(scope="module")
def folder(golden):
    return golden / "world-model"


@pytest.fixture(scope="module")
def dit(folder):
    weights = folder / "dit_tiny.safetensors"
    return load_module(lambda: wovr(width=64, heads=2, blocks=2, ffn=96), weights).requires_grad_(
        False
    )


@pytest.fixture(scope="module")
def tables(folder):
    return json.loads((folder / "tables.json").read_text())


def vectors(path):
    return {name: tensor.float() for name, tensor in load_file(path).items()}


@pytest.mark.parametrize("first", [0, 2])
def test_forward(dit, folder, first):
    case = vectors(folder / "dit_forward.safetensors")
    velocity = dit(case["latents"], case["timestep"].expand(2), case["actions"], first)
    torch.testing.assert_close(velocity, case["velocity"][:, :, first:], atol=1e-4, rtol=0)


def test_full_size_names_and_shapes(folder):
    manifest = json.loads((folder / "manifests" / "dit.json").read_text())
    (expected,) = (value for value in manifest.values() if isinstance(value, dict))
    with torch.device("meta"):
        model = wovr(width=3072, heads=24, blocks=30, ffn=14336)
    assert {name: list(tensor.shape) for name, tensor in model.state_dict().items()} == expected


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

        def __call__(self, latents, timestep, actions, first):
            seen.append(latents[:, :, first:])
            return target

    result = flow.sample(Oracle(), torch.zeros_like(noise), None, noise, SamplerConfig(steps=4))
    torch.testing.assert_close(result, target)
    for latents, (sigma, _) in zip(seen, pairwise(flow.noise_levels(4, 5.0)), strict=True):
        torch.testing.assert_close(latents, (1 - sigma) * target + sigma * noise)
