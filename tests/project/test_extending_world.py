"""The examples that add an encoder and a reward model."""

import runpy
from unittest.mock import patch

import pytest
import torch
from places import ROOT

from oneiro.backend.weights import CPU
from oneiro.workflows.bench.inputs import random_actions, random_starts
from oneiro.world_model.video.imagination import Imagination
from oneiro.world_model.video.loading import load_world
from oneiro.world_model.video.model import World
from oneiro.world_model.video.registry import CODECS, REWARD_MODELS

EXAMPLES = ROOT / "examples/extending"
FLAGS = [
    *("--codec.kind", "linear", "--codec.options", "patch", 4, "--codec-fit.steps", 30),
    *("--head.kind", "mlp", "--head.options", "hidden", 12, "--head-fit.steps", 3),
    *("--dynamics.width", 16, "--dynamics.blocks", 1, "--dynamics-fit.steps", 2),
    *("--codec-fit.rate", 0.02, "--no-costs", "--no-state", "--videos", 0, "--workers", 1),
]


@pytest.fixture
def registered():
    with patch.dict(CODECS), patch.dict(REWARD_MODELS):
        for name in ("encoder.py", "reward_model.py"):
            runpy.run_path(str(EXAMPLES / name))
        yield


def test_the_examples_are_fitted_stored_and_imagined_with(oneiro, dots, tmp_path, registered):
    result = oneiro("fit", "world", dots, "--out", tmp_path / "world", *FLAGS)
    assert result["held_out"]["codec_psnr"] > 15

    world = load_world(tmp_path / "world", CPU)
    assert world.codec.encoder.stride == (4, 4)
    assert world.reward_model.hidden.out_features == 12
    torch.manual_seed(0)
    untrained = World.untrained(world.config).reward_model.output_layer.weight
    assert (world.reward_model.output_layer.weight - untrained).abs().max() > 1e-3

    imagination = Imagination(world)
    imagination.begin(random_starts(world.config, 2), 1, seed=0)
    imagined = imagination.advance(random_actions(world, 2), 8)
    assert imagined.frames.shape == (2, 8, 2, 16, 16, 3)
    assert imagined.success.shape == (2, 8)

    del CODECS["linear"]
    assert "the program that registers it" in oneiro.refuses("inspect", tmp_path / "world")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--codec.kind linear --codec.options pach 4", "Did you mean 'patch'?"),
        ("--codec.options patch 4", "Use codec.light instead"),
        ("--head.kind mlp --head.options smoothing 2", "smoothing is 2.0"),
        ("--head.kind frames", "reads frames"),
        ("--head.kind other", "must be one of"),
    ],
)
def test_bad_choices_are_refused_before_any_data_is_read(
    oneiro, tmp_path, registered, flags, message
):
    words = "fit", "world", tmp_path / "missing", "--out", tmp_path / "world", *flags.split()
    assert message in oneiro.refuses(*words)
