"""The light codec: a block's four frames stacked on channels, and 2-D convolutions."""

from __future__ import annotations

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oneiro.backend.device import mixed_precision
from oneiro.backend.inputs import from_pixels
from oneiro.training.fit_loop import BatchLoss
from oneiro.world_model.video.codecs.base import BlockCodec, Residual, picture_loss, with_noise
from oneiro.world_model.video.codecs.clips import ClipPool
from oneiro.world_model.video.codecs.config import LightConfig
from oneiro.world_model.video.config import FRAMES_PER_LATENT


class LightCodec(BlockCodec):
    Settings = LightConfig

    def __init__(self, config: LightConfig, height: int, width: int) -> None:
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

    def loss(self, pool: ClipPool, batch: int) -> BatchLoss:
        """Where the pool has a teacher, it learns to write and to read the teacher's latents."""

        def loss(_done: Tensor) -> Tensor:
            numbers = pool.choose(batch)
            blocks = pool.take(numbers, FRAMES_PER_LATENT)
            mismatch: Tensor | float = 0.0
            with mixed_precision(pool.device):
                if pool.teacher_latents is None:
                    latents = self.batch_standardised(self.raw_latents(blocks).float())
                else:
                    own = self.encode_blocks(blocks).float()
                    theirs = pool.teacher_latents[numbers].float()
                    latents = torch.cat([own[: batch // 2], theirs[batch // 2 :]])
                    mismatch = F.mse_loss(own, theirs)
                decoded = self.decode_blocks(with_noise(latents))
            return picture_loss(decoded.float() - from_pixels(blocks)) + mismatch

        return loss
