"""Codecs turn one camera's frames into latents and back."""

from __future__ import annotations

from itertools import pairwise
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oneiro.backend.inputs import from_pixels, to_pixels
from oneiro.world.config import FRAMES_PER_LATENT, CodecConfig


class Codec(Protocol):
    """A clip of 1 + 4k frames has 1 + k latents: the first frame has one to itself."""

    def encode(self, frames: Tensor) -> Tensor:
        """[B, 1 + 4k, H, W, 3] uint8 to [B, C, 1 + k, h, w], at about unit scale."""

    def decode(self, latents: Tensor, last: int) -> Tensor:
        """The clip's `last` frames, [B, last, H, W, 3] uint8."""


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(F.silu(self.first(F.silu(x))))


class LightCodec(nn.Module):
    """Stacks a block of four frames on channels and uses 2-D convolutions.

    Blocks are independent, so a latent can be carried over and any frame decoded alone.
    """

    latent_mean: Tensor
    latent_scale: Tensor

    def __init__(self, config: CodecConfig) -> None:
        super().__init__()
        self.config, self._frame_channels = config, 3 * config.fold**2
        block_channels = FRAMES_PER_LATENT * self._frame_channels

        widths = config.encoder_widths
        self.encoder = nn.Sequential(nn.Conv2d(block_channels, widths[0], 1), Residual(widths[0]))
        for fine, coarse in pairwise(widths):
            self.encoder.extend([nn.Conv2d(fine, coarse, 2, stride=2), Residual(coarse)])
        self.encoder.append(nn.Conv2d(widths[-1], config.channels, 1))

        widths = config.decoder_widths[::-1]
        stem = nn.Conv2d(config.channels, widths[0], 3, padding=1)
        self.decoder = nn.Sequential(stem, Residual(widths[0]))
        for coarse, fine in pairwise(widths):
            self.decoder.extend([nn.ConvTranspose2d(coarse, fine, 2, stride=2), Residual(fine)])
        self.to_frames = nn.Conv2d(widths[-1], block_channels, 3, padding=1)

        self.register_buffer("latent_mean", torch.zeros(config.channels, 1, 1))
        self.register_buffer("latent_scale", torch.ones(config.channels, 1, 1))

    def encode(self, frames: Tensor) -> Tensor:
        first = frames[:, :1].expand(-1, FRAMES_PER_LATENT - 1, -1, -1, -1)
        blocks = torch.cat([first, frames], dim=1).view(-1, FRAMES_PER_LATENT, *frames.shape[2:])
        return self.encode_blocks(blocks).unflatten(0, (len(frames), -1)).transpose(1, 2)

    def decode(self, latents: Tensor, last: int) -> Tensor:
        needed = latents[:, :, -last // FRAMES_PER_LATENT :].transpose(1, 2).flatten(0, 1)
        blocks = self.decode_blocks(needed, min(last, FRAMES_PER_LATENT))
        return to_pixels(blocks.reshape(len(latents), -1, *blocks.shape[2:])[:, -last:])

    def encode_blocks(self, blocks: Tensor) -> Tensor:
        """[B, 4, H, W, 3] uint8 to [B, C, h, w]."""
        return (self.raw_latents(blocks) - self.latent_mean) / self.latent_scale

    def raw_latents(self, blocks: Tensor) -> Tensor:
        fold = self.config.fold
        cells = blocks.unflatten(3, (-1, fold)).unflatten(2, (-1, fold))  # [B, 4, y, f, x, f, 3]
        folded = cells.permute(0, 2, 4, 1, 3, 5, 6).flatten(3).permute(0, 3, 1, 2)  # Channels last.
        return self.encoder(from_pixels(folded, self.latent_mean.dtype))

    def decode_blocks(self, latents: Tensor, last: int = FRAMES_PER_LATENT) -> Tensor:
        """[B, C, h, w] to each block's `last` frames, [B, last, H, W, 3] in about [-1, 1]."""
        features = F.silu(self.decoder(latents.contiguous(memory_format=torch.channels_last)))
        wanted, bias = slice(-last * self._frame_channels, None), self.to_frames.bias
        assert bias is not None
        folded = F.conv2d(features, self.to_frames.weight[wanted], bias[wanted], padding=1)
        cells = folded.unflatten(1, (last, self.config.fold, self.config.fold, 3))
        return cells.permute(0, 1, 5, 2, 6, 3, 4).flatten(4, 5).flatten(2, 3)
