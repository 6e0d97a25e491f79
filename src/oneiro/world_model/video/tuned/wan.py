"""The Wan VAE's pass over a clip's later frames, with channels last and fused norms.

Videos are [B, T, H, W, C]. What the first frame left behind is read from a bank, in which each
clip has a slot, so the clips of a group share it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oneiro.backend.fused import add_norm_silu_pad, join_corners
from oneiro.world_model.video.codecs import wan_layers as plain
from oneiro.world_model.video.codecs.wan import Decoder, Encoder, WanCodec
from oneiro.world_model.video.tuned.winograd import WinogradConv, suits

# cuDNN's fast kernels need channels in multiples of this.
ALIGNMENT = 8
# After doubling, the three taps of an even output fall on two old pixels, and so do an odd one's.
FOLDED_TAPS = (((1.0, 0.0, 0.0), (0.0, 1.0, 1.0)), ((1.0, 1.0, 0.0), (0.0, 0.0, 1.0)))


class _Sum(NamedTuple):
    """`x + bias + skip`. The next norm forms that sum as it reads them."""

    x: Tensor
    bias: Tensor | None = None
    skip: Tensor | None = None

    def formed(self) -> Tensor:
        for part in (self.bias, self.skip):
            if part is not None:
                self.x.add_(part)
        return self.x


class _Anchors(NamedTuple):
    layers: Iterator[Tensor]  # Each [slots, H, W, C], in the order in which the layers run.
    slots: Tensor  # [B]

    def past(self) -> plain.Past:
        """For one temporal layer that runs in its plain form."""
        return plain.Past([_channels_first(next(self.layers)[self.slots, None])])


class TunedWan:
    """Pictures are [B, T, H, W, 3] in [-1, 1], and latents [B, C, F, h, w]."""

    def __init__(self, codec: WanCodec) -> None:
        self._codec = codec
        codec.store_channels_last()
        ups = [layer for layer in codec.modules() if isinstance(layer, plain.Up)]
        self._folded = {up: _fold_doubling(_layers(up.resample)[1].weight) for up in ups}
        # The first stage has the most weights to copy, and the least work to save.
        stages = _layers(codec.decoder.upsamples)[1:]
        self._winograd = {
            block: _winograd_convs(block)
            for stage in stages
            for block in stage.upsamples
            if isinstance(block, plain.ResidualBlock) and suits(block)
        }

    @property
    def derived_weights(self) -> list[Tensor]:
        convs = chain.from_iterable(self._winograd.values())
        return [*self._folded.values(), *(weight for conv in convs for weight in conv.weights)]

    def encode(self, pictures: Tensor, bank: Sequence[Tensor], slots: Tensor) -> Tensor:
        codec, anchors = self._codec, _Anchors(iter(bank), slots)
        features = self._network(codec.encoder, codec.fold(pictures), anchors, last=0)
        return codec.standardise(codec.mean_of(features))

    def decode(self, latents: Tensor, bank: Sequence[Tensor], slots: Tensor, last: int) -> Tensor:
        codec, anchors = self._codec, _Anchors(iter(bank), slots)
        return codec.unfold(self._network(codec.decoder, codec.features_of(latents), anchors, last))

    def _network(
        self, network: Encoder | Decoder, video: Tensor, anchors: _Anchors, last: int
    ) -> Tensor:
        """Takes and gives [B, C, T, H, W]. Only the `last` frames are made; 0 means all."""
        first = anchors.past().recall()
        padded = _channels_last(torch.cat([torch.zeros_like(first), first, video], dim=2))
        stream = _Sum(_convolve(padded, network.conv1.weight), network.conv1.bias)
        for layer in network.body:
            stream = self._layer(layer, stream, anchors)
        norm, _, conv = _layers(network.head)
        padded = _activate(stream, norm, anchors, keep_sum=False)[:, -2 - last if last else 0 :]
        return _channels_first(_convolve(padded, conv.weight) + conv.bias)

    def _layer(self, layer: nn.Module, stream: _Sum, anchors: _Anchors) -> _Sum:
        if isinstance(layer, plain.ResidualBlock):
            return _residual_block(layer, stream, anchors)
        if isinstance(layer, plain.EncoderStage):
            return _encoder_stage(layer, stream.formed(), anchors)
        if isinstance(layer, plain.DecoderStage):
            return self._decoder_stage(layer, stream.formed(), anchors)
        return _Sum(_channels_last(layer(_channels_first(stream.formed()))))

    def _decoder_stage(self, stage: plain.DecoderStage, entry: Tensor, anchors: _Anchors) -> _Sum:
        stream = _Sum(entry)
        for layer in _layers(stage.upsamples):
            if isinstance(layer, plain.Up):
                return _Sum(self._up(layer, stream.formed(), entry))
            # The frames of a short chunk do not come in threes.
            if layer in self._winograd and entry.shape[1] % 3 == 0:
                stream = _winograd_block(layer, self._winograd[layer], stream.formed(), anchors)
            else:
                stream = _residual_block(layer, stream, anchors)
        return stream

    def _up(self, up: plain.Up, x: Tensor, entry: Tensor) -> Tensor:
        """Doubles `x`, and adds the stage's `entry`, spread over the new cells."""
        if up.time_conv is not None:
            padded = _channels_first(F.pad(x, (0, 0, 0, 0, 0, 0, 2, 0)))
            halves = _channels_last(up.time_conv(padded)).unflatten(4, (2, -1))
            x = halves.permute(0, 1, 4, 2, 3, 5).flatten(1, 2)
        images = x.flatten(0, 1).permute(0, 3, 1, 2)
        corners = F.conv2d(images, self._folded[up], padding=1).permute(0, 2, 3, 1).contiguous()
        bias = _layers(up.resample)[1].bias
        doubled = join_corners(corners.unflatten(3, (2, 2, -1)), bias, entry.flatten(0, 1))
        return doubled.unflatten(0, x.shape[:2])


def _encoder_stage(stage: plain.EncoderStage, entry: Tensor, anchors: _Anchors) -> _Sum:
    stream = _Sum(entry)
    for layer in _layers(stage.downsamples):
        if isinstance(layer, plain.Down):
            past = plain.Past(()) if layer.time_conv is None else anchors.past()
            smaller = layer(_channels_first(stream.formed()), past)
            return _Sum(_channels_last(smaller + stage.pooled(_channels_first(entry), past)))
        stream = _residual_block(layer, stream, anchors)
    return _Sum(stream.formed(), skip=entry)


def _residual_block(block: plain.ResidualBlock, stream: _Sum, anchors: _Anchors) -> _Sum:
    first_norm, _, first, second_norm, _, _, second = _layers(block.residual)
    hidden = _convolve(_activate(stream, first_norm, anchors, keep_sum=True), first.weight)
    padded = _activate(_Sum(hidden, first.bias), second_norm, anchors, keep_sum=False)
    return _Sum(_convolve(padded, second.weight), second.bias, _shortcut(block, stream.x))


def _winograd_convs(block: plain.ResidualBlock) -> tuple[WinogradConv, WinogradConv]:
    first_norm, _, first, second_norm, _, _, second = _layers(block.residual)
    return WinogradConv(first_norm, first), WinogradConv(second_norm, second)


def _winograd_block(
    block: plain.ResidualBlock, convs: Sequence[WinogradConv], x: Tensor, anchors: _Anchors
) -> _Sum:
    first, second = convs
    hidden = first(x, next(anchors.layers), anchors.slots)
    return _Sum(second(hidden, next(anchors.layers), anchors.slots, _shortcut(block, x)))


def _shortcut(block: plain.ResidualBlock, x: Tensor) -> Tensor:
    if isinstance(block.shortcut, nn.Conv3d):
        return F.linear(x, block.shortcut.weight.flatten(1), block.shortcut.bias)
    return x


def _activate(stream: _Sum, norm: plain.Norm, anchors: _Anchors, keep_sum: bool) -> Tensor:
    gamma = norm.gamma.flatten()
    return add_norm_silu_pad(*stream, gamma, next(anchors.layers), anchors.slots, keep_sum)


def _convolve(padded: Tensor, weight: Tensor) -> Tensor:
    """Without the bias, which would cost a pass of its own."""
    outputs, inputs = weight.shape[:2]
    if outputs % ALIGNMENT or inputs % ALIGNMENT:
        more = 0, -inputs % ALIGNMENT, *(0,) * 7, -outputs % ALIGNMENT
        weight = _channels_first(F.pad(_channels_last(weight), more))
        padded = F.pad(padded, more[:2]) if inputs % ALIGNMENT else padded
    video = F.conv3d(_channels_first(padded.contiguous()), weight, padding=(0, 1, 1))
    return _channels_last(video[:, :outputs])


def _fold_doubling(weight: Tensor) -> Tensor:
    """A 3 x 3 convolution after doubling, as four of 2 x 2 before it: 4 / 9 of the work."""
    taps = torch.tensor(FOLDED_TAPS, device=weight.device)
    rows = (weight.detach().float()[:, :, None, None] * taps[..., None]).sum(dim=4)  # o i y a x
    folded = (rows[:, :, :, :, None, None] * taps).sum(dim=6)  # o i y a x b
    folded = folded.permute(2, 4, 0, 1, 3, 5).flatten(0, 2)
    return folded.to(weight.dtype).contiguous(memory_format=torch.channels_last)


def _layers(sequence: nn.Sequential) -> list[Any]:
    return list(sequence)


def _channels_first(video: Tensor) -> Tensor:
    return video.permute(0, 4, 1, 2, 3)


def _channels_last(video: Tensor) -> Tensor:
    return video.permute(0, 2, 3, 4, 1).contiguous()
