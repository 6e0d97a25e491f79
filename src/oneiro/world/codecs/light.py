"""The light codec: a block's four frames stacked on channels, and 2-D convolutions."""

from __future__ import annotations

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oneiro.backend.inputs import from_pixels
from oneiro.world.codecs.base import BlockCodec, Residual
from oneiro.world.config import FRAMES_PER_LATENT, LightConfig


class LightCodec(BlockCodec):
    def __init__(self, config: LightConfig) -> None:
        super().__init__(config.channels)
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

    def encode_blocks(self, blocks: Tensor) -> Tensor:
        return (self.raw_latents(blocks) - self.latent_mean) / self.latent_scale

    def raw_latents(self, blocks: Tensor) -> Tensor:
        fold = self.config.fold
        cells = blocks.unflatten(3, (-1, fold)).unflatten(2, (-1, fold))  # [B, 4, y, f, x, f, 3]
        folded = cells.permute(0, 2, 4, 1, 3, 5, 6).flatten(3).permute(0, 3, 1, 2)  # Channels last.
        return self.encoder(from_pixels(folded, self.dtype))

    def decode_blocks(self, latents: Tensor, last: int = FRAMES_PER_LATENT) -> Tensor:
        features = F.silu(self.decoder(latents.contiguous(memory_format=torch.channels_last)))
        wanted, bias = slice(-last * self._frame_channels, None), self.to_frames.bias
        assert bias is not None
        folded = F.conv2d(features, self.to_frames.weight[wanted], bias[wanted], padding=1)
        cells = folded.unflatten(1, (last, self.config.fold, self.config.fold, 3))
        return cells.permute(0, 1, 5, 2, 6, 3, 4).flatten(4, 5).flatten(2, 3)
