"""The Wan2.2 VAE, at any width, with its tensor names: 16 x in space and 4 x in time.

It is causal: a latent depends on all earlier frames of its clip, and a frame on all earlier
latents. So nothing can be carried from one window to the next but the first frame's work.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

from oneiro.backend.device import mixed_precision
from oneiro.backend.inputs import from_pixels, to_pixels
from oneiro.training.fit_loop import BatchLoss
from oneiro.world_model.video.codecs.base import Codec, picture_loss, with_noise
from oneiro.world_model.video.codecs.clips import ClipPool
from oneiro.world_model.video.codecs.config import WanConfig
from oneiro.world_model.video.codecs.wan_layers import (
    CausalConv,
    Chain,
    DecoderStage,
    EncoderStage,
    FrameAttention,
    Norm,
    Past,
    ResidualBlock,
)
from oneiro.world_model.video.config import FRAMES_PER_LATENT, WINDOW_FRAMES

FOLDED_CHANNELS = 12
BLOCKS_PER_CLIP = 4


def _middle(width: int) -> Chain:
    return Chain(ResidualBlock(width, width), FrameAttention(width), ResidualBlock(width, width))


class Encoder(nn.Module):
    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.conv1 = CausalConv(FOLDED_CHANNELS, width)
        self.downsamples = Chain(
            EncoderStage(width, width, spatial=True, temporal=False),
            EncoderStage(width, 2 * width, spatial=True, temporal=True),
            EncoderStage(2 * width, 4 * width, spatial=True, temporal=True),
            EncoderStage(4 * width, 4 * width, spatial=False, temporal=False),
        )
        self.middle = _middle(4 * width)
        self.head = Chain(Norm(4 * width), nn.SiLU(), CausalConv(4 * width, outputs))

    @property
    def body(self) -> list[nn.Module]:
        return [*self.downsamples, *self.middle]

    def forward(self, x: Tensor, past: Past) -> Tensor:
        return self.head(self.middle(self.downsamples(self.conv1(x, past), past), past), past)


class Decoder(nn.Module):
    def __init__(self, width: int, inputs: int) -> None:
        super().__init__()
        self.conv1 = CausalConv(inputs, 4 * width)
        self.middle = _middle(4 * width)
        self.upsamples = Chain(
            DecoderStage(4 * width, 4 * width, spatial=True, temporal=True),
            DecoderStage(4 * width, 4 * width, spatial=True, temporal=True),
            DecoderStage(4 * width, 2 * width, spatial=True, temporal=False),
            DecoderStage(2 * width, width, spatial=False, temporal=False),
        )
        self.head = Chain(Norm(width), nn.SiLU(), CausalConv(width, FOLDED_CHANNELS))

    @property
    def body(self) -> list[nn.Module]:
        return [*self.middle, *self.upsamples]

    def forward(self, x: Tensor, past: Past) -> Tensor:
        return self.head(self.upsamples(self.middle(self.conv1(x, past), past), past), past)


class WanCodec(Codec):
    """Pictures are [B, T, H, W, 3] in [-1, 1]. With a `past`, a method runs one of the passes."""

    Settings = WanConfig

    def __init__(self, config: WanConfig, height: int, width: int) -> None:
        super().__init__(config.channels)
        channels = config.channels
        # The encoder also gives a variance, which nothing samples from.
        self.encoder = Encoder(config.encoder_width, 2 * channels)
        self.conv1 = nn.Conv3d(2 * channels, 2 * channels, 1)
        self.conv2 = nn.Conv3d(channels, channels, 1)
        self.decoder = Decoder(config.decoder_width, channels)

    def encode(self, frames: Tensor) -> Tensor:
        return self.encode_pictures(from_pixels(frames, self.dtype))

    def decode(self, latents: Tensor, last: int) -> Tensor:
        return to_pixels(self.decode_pictures(latents)[:, -last:])

    def loss(self, pool: ClipPool, batch: int) -> BatchLoss:
        """On whole windows, since each latent is decoded with all that came before it."""
        clips = max(1, batch // BLOCKS_PER_CLIP)
        self.store_channels_last()

        def loss(_done: Tensor) -> Tensor:
            frames = pool.draw(clips, WINDOW_FRAMES)
            with mixed_precision(pool.device):
                raw = self.raw_latents(from_pixels(frames)).float()
                latents = self.batch_standardised(raw.flatten(2, 3)).view_as(raw)
                latents, frames = _with_cuts(latents, frames)
                decoded = self.decode_pictures(with_noise(latents))
            return picture_loss(decoded.float() - from_pixels(frames))

        return loss

    def encode_pictures(self, pictures: Tensor, past: Past | None = None) -> Tensor:
        return self.standardise(self.raw_latents(pictures, past))

    def decode_pictures(self, latents: Tensor, past: Past | None = None) -> Tensor:
        """Not clamped, so that fitting has a gradient everywhere."""
        return self.unfold(_run(self.decoder, self.features_of(latents), past))

    def raw_latents(self, pictures: Tensor, past: Past | None = None) -> Tensor:
        return self.mean_of(_run(self.encoder, self.fold(pictures), past))

    def mean_of(self, features: Tensor) -> Tensor:
        return self.conv1(features).chunk(2, dim=1)[0]

    def standardise(self, raw: Tensor) -> Tensor:
        return (raw - self.latent_mean[..., None]) / self.latent_scale[..., None]

    def features_of(self, latents: Tensor) -> Tensor:
        return self.conv2(latents * self.latent_scale[..., None] + self.latent_mean[..., None])

    @staticmethod
    def fold(pictures: Tensor) -> Tensor:
        """To [B, 12, T, H / 2, W / 2]. As released, the column offset comes before the row's."""
        cells = pictures.unflatten(3, (-1, 2)).unflatten(2, (-1, 2))  # [B, T, y, dy, x, dx, 3]
        return cells.permute(0, 1, 2, 4, 6, 5, 3).flatten(4).permute(0, 4, 1, 2, 3)

    @staticmethod
    def unfold(video: Tensor) -> Tensor:
        cells = video.unflatten(1, (3, 2, 2))  # [B, 3, dx, dy, T, y, x]
        return cells.permute(0, 4, 5, 3, 6, 2, 1).flatten(4, 5).flatten(2, 3)

    def store_channels_last(self) -> None:
        """cuDNN would otherwise transpose every weight and every input, on every call."""
        layouts = {nn.Conv2d: torch.channels_last, nn.Conv3d: torch.channels_last_3d}
        for layer in self.modules():
            for kind, layout in layouts.items():
                if isinstance(layer, kind):
                    layer.weight.data = layer.weight.data.contiguous(memory_format=layout)


def _with_cuts(latents: Tensor, frames: Tensor) -> tuple[Tensor, Tensor]:
    """Every other clip gets blocks from anywhere in the batch, so that a latent must stand alone.

    Otherwise a scene that stands still would be written into the first latent only.
    """
    later = latents[:, :, 1:].transpose(1, 2)  # [B, 3, C, h, w]
    own = torch.arange(later.shape[:2].numel(), device=later.device).view(later.shape[:2])
    order = torch.where(own[:, :1] % 2 == 1, torch.randint_like(own, own.numel()), own)
    blocks = frames[:, 1:].unflatten(1, (-1, FRAMES_PER_LATENT)).flatten(0, 1)
    moved = later.flatten(0, 1).index_select(0, order.flatten()).view(later.shape)
    return (
        torch.cat([latents[:, :, :1], moved.transpose(1, 2)], dim=2),
        torch.cat([frames[:, :1], blocks[order].flatten(1, 2)], dim=1),
    )


def _run(network: Callable[[Tensor, Past], Tensor], video: Tensor, past: Past | None) -> Tensor:
    """One pass if a `past` is given, and otherwise both, over a whole clip."""
    if past is not None:
        return network(video, past)
    first = Past()
    parts = [network(video[:, :, :1], first)]
    if video.shape[2] > 1:
        parts.append(network(video[:, :, 1:], Past(first.inputs)))
    return torch.cat(parts, dim=2)
