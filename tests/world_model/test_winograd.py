"""Winograd's method gives what the plain layers give, and keeps within fp16."""

import copy

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from oneiro.world_model.video.codecs import wan_layers as plain
from oneiro.world_model.video.codecs.config import WanConfig
from oneiro.world_model.video.codecs.wan import WanCodec
from oneiro.world_model.video.tuned import winograd
from oneiro.world_model.video.tuned.wan import TunedWan

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
WIDTH = 32


@pytest.fixture(autouse=True)
def narrow_layers_too(monkeypatch):
    monkeypatch.setattr(winograd, "LEAST_CHANNELS", 1)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)


def random_layers():
    layers = plain.Chain(plain.Norm(WIDTH), torch.nn.SiLU(), plain.CausalConv(WIDTH, 16))
    layers.requires_grad_(False)[0].gamma.uniform_(0.5, 2)
    return layers.to(DEVICE)


def both_ways(layers, video):
    """[B, T, H, W, C] results for all but the first frame of a [B, C, 1 + T, H, W] video."""
    first = plain.Past()
    layers(video[:, :, :1], first)
    expected = layers(video[:, :, 1:], plain.Past(first.inputs))
    x, anchors, expected = (
        one.permute(0, 2, 3, 4, 1).contiguous()
        for one in (video[:, :, 1:], *first.inputs, expected)
    )
    slots = torch.arange(len(video), device=DEVICE)
    return expected, winograd.WinogradConv(layers[0], layers[2])(x, anchors[:, 0], slots)


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


@pytest.mark.parametrize("frames", [3, 6, 12])
def test_it_is_the_same_convolution(frames):
    video = torch.randn(2, WIDTH, 1 + frames, 5, 4, device=DEVICE)
    expected, found = both_ways(random_layers(), video)
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("weight_scale", [1e-6, 1, 1e6])
def test_it_rounds_no_worse_than_bf16_whatever_the_weights_scale(weight_scale):
    layers = random_layers()
    for parameter in layers[2].parameters():
        parameter.mul_(weight_scale)
    video = torch.randn(2, WIDTH, 7, 5, 4, device=DEVICE).bfloat16()
    usual, found = both_ways(layers.bfloat16(), video)
    exact = both_ways(copy.deepcopy(layers).float(), video.float())[0]
    assert error(found, exact) < error(usual, exact) < 0.01


def test_the_largest_product_does_not_overflow():
    layers = random_layers()
    layers[0].gamma.fill_(900)
    layers[2].weight.fill_(1)
    layers[2].weight[1] = 0
    video = torch.ones(1, WIDTH, 7, 3, 3, device=DEVICE)
    usual, found = both_ways(layers.bfloat16(), video.bfloat16())
    assert error(found.float(), usual.float()) < 0.01


def test_a_block_whose_inputs_could_overflow_is_left_as_it_is():
    block = plain.ResidualBlock(WIDTH, WIDTH).requires_grad_(False)
    assert winograd.suits(block)
    block.residual[3].gamma[5] = -2000
    assert not winograd.suits(block)


def test_the_decoder_draws_the_same_frames_with_less_arithmetic(monkeypatch):
    codec = WanCodec(WanConfig(8, 4, 8), 32, 32).requires_grad_(False).to(DEVICE)
    latents, first = torch.randn(2, 8, 4, 2, 2, device=DEVICE), plain.Past()
    codec.decode_pictures(latents[:, :, :1], first)
    bank = [video[:, :, 0].permute(0, 2, 3, 1).contiguous() for video in first.inputs]

    def flop_of_decoding():
        with FlopCounterMode(display=False) as counter:
            found = TunedWan(codec).decode(latents[:, :, 1:], bank, torch.arange(2).to(DEVICE), 8)
        torch.testing.assert_close(found, codec.decode_pictures(latents)[:, -8:], atol=1e-4, rtol=0)
        return counter.get_flop_counts()["Global"][torch.ops.aten.convolution]

    less = flop_of_decoding()
    monkeypatch.setattr(winograd, "LEAST_CHANNELS", 1000)
    assert less < 0.7 * flop_of_decoding()
