"""The point codec, and the recipe that uses it."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scenes import dot_column, dot_episode, stored

from oneiro.algorithms.fitting.reward_model import real_blocks
from oneiro.core.monitor import SILENT
from oneiro.training.fit_loop import Schedule, fit
from oneiro.world_model.video.codecs.clips import ClipPool
from oneiro.world_model.video.codecs.config import PointsConfig
from oneiro.world_model.video.codecs.points import PointCodec
from oneiro.world_model.video.loading import load_world, read_world_config

CPU = torch.device("cpu")


@pytest.fixture
def codec():
    torch.manual_seed(0)
    return PointCodec(PointsConfig(4, 8, 8), 16, 24).requires_grad_(False)


def test_a_latent_holds_each_of_its_four_frames_in_order(codec):
    frames = torch.randint(256, (2, 9, 16, 24, 3), dtype=torch.uint8)
    codec.latent_mean.normal_()
    codec.latent_scale.fill_(0.3)
    alone = codec.draw(codec.find(frames.flatten(0, 1))[0]).view(frames.shape)
    latents = codec.encode(frames)
    torch.testing.assert_close(codec.decode_blocks(latents[:, :, 2]), alone[:, 5:])
    torch.testing.assert_close(codec.decode_blocks(latents[:, :, 1], 1), alone[:, 4:5])
    overlapping = codec.encode_overlapping(frames[0], torch.tensor([[0, 0, 0, 0], [1, 2, 3, 4]]))
    torch.testing.assert_close(overlapping, latents[0, :, :2].transpose(0, 1))


def test_places_have_one_scale_on_a_frame_that_is_not_square(codec):
    maps = torch.zeros(1, 4, 4, 6)
    maps[0, 0, 0, 0] = maps[0, 1, 3, 5] = maps[0, 2, 1, 2] = maps[0, 2, 1, 3] = 10
    codec.encoder.register_forward_hook(lambda *_: maps)
    points = codec.find(torch.zeros(1, 16, 24, 3, dtype=torch.uint8))[0][0]
    torch.testing.assert_close(6 * points, torch.tensor([[-3.0, -5], [3, 5], [-1, 0], [0, 0]]))


def test_a_backdrop_begins_as_the_still_room_and_shows_where_nothing_is_drawn():
    episode = dot_episode(0, 12, push_at=8, counted=False)
    codec = PointCodec(PointsConfig(4, 8, 8, backdrop=True), 16, 16).requires_grad_(False)
    codec.loss(ClipPool([replace(episode, frames=episode.frames[:, :1])], CPU), 2)
    codec.decoder[-1].bias[3::4] = -100
    late = torch.tensor(episode.frames[None, -1:, 0]).expand(-1, 5, -1, -1, -1)
    assert dot_column(late[0, 0]) == 2
    np.testing.assert_array_equal(codec.decode(codec.encode(late), 1)[0, 0], episode.frames[0, 0])


def test_a_backdrop_is_refused_for_two_cameras(oneiro, dots, tmp_path):
    flags = "--recipe", "tabletop", "--codec.points.backdrop", "--out", tmp_path / "w"
    assert "Choose one with --cameras" in oneiro.refuses("fit", "world", dots, *flags)


@pytest.mark.slow
def test_points_learn_where_a_dot_is_from_pixels_alone():
    torch.manual_seed(0)
    episode = dot_episode(0, 12, counted=False)
    codec = PointCodec(PointsConfig(6, 32, 32), 16, 16)
    fit(
        "codec",
        codec,
        codec.loss(ClipPool([episode], CPU), 16),
        Schedule(300, 6e-3),
        SILENT,
    )
    clip = torch.tensor(episode.frames[None, :9, 0])
    decoded = codec.decode(codec.encode(clip), 9)[0]
    assert [dot_column(frame) for frame in decoded] == [0] * 6 + [2] * 3
    assert 10 * math.log10(255**2 / (decoded.float() - clip[0]).square().mean()) > 25


@pytest.mark.slow
def test_flags_win_over_the_shipped_world_recipe(oneiro, dots, tmp_path):
    steps = "--codec-fit.steps", 1, "--dynamics-fit.steps", 1, "--head-fit.steps", 1
    flags = "--recipe", "TableTop", "--dynamics.blocks", 1, *steps, "--workers", 1
    oneiro("fit", "world", dots, "--out", tmp_path / "w", *flags)
    config = read_world_config(tmp_path / "w")
    assert (config.codec.kind, config.dynamics.blocks, config.dynamics.ffn) == ("points", 1, 768)
    assert config.latent_shape == (32, 4, 2)
    assert "tabletop" in oneiro.refuses("fit", "world", dots, "--out", "x", "--recipe", "demo")


@pytest.mark.slow
def test_the_head_sees_successes_that_last_only_an_episodes_last_frames(dot_world):
    store = stored(load_world(dot_world, CPU), [dot_episode(0, 48, success_at=44)])
    torch.manual_seed(0)
    shares = real_blocks(store, 4000).success.float().mean(dim=0)
    assert np.allclose(shares, np.arange(4) * (1 / 8 + 1 / 44) / 2, atol=0.02)


def test_a_world_that_knows_only_pure_noise_refuses_more_steps(oneiro, starter, dots, tmp_path):
    inputs = "--policy", starter / "baseline", "--world", starter / "world"
    train = "train", *inputs, "--out", tmp_path / "run", "--dry-run", "--sampling-steps", 2
    fit = (
        "fit",
        "world",
        dots,
        "--out",
        tmp_path / "w",
        "--recipe",
        "tabletop",
        "--sampler.steps",
        2,
    )
    for flags in (train, fit):
        assert "only one sampling step" in oneiro.refuses(*flags)
