"""The interface of a codec: an encoder of frames, with its decoder."""

from __future__ import annotations

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oneiro.backend.device import mixed_precision
from oneiro.backend.inputs import from_pixels, to_pixels
from oneiro.training.fit_loop import BatchLoss
from oneiro.world_model.video.codecs.clips import ClipPool
from oneiro.world_model.video.codecs.config import CodecSettings
from oneiro.world_model.video.config import FRAMES_PER_LATENT

# Decoding must forgive the errors of the dynamics. Noise also keeps the latents smooth.
MAX_LATENT_NOISE = 0.3
STATISTICS_MOMENTUM = 0.05
ABSOLUTE_ERROR_WEIGHT = 0.05


class Codec(nn.Module):
    """A clip of 1 + 4k frames has 1 + k latents: the first frame has one to itself.

    A subclass is built from its `Settings` and a frame's height and width. A fit trains those of
    its parameters that require gradients.
    """

    Settings: ClassVar[type[CodecSettings]]
    latent_mean: Tensor
    latent_scale: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("latent_mean", torch.zeros(channels, 1, 1))
        self.register_buffer("latent_scale", torch.ones(channels, 1, 1))

    @property
    def dtype(self) -> torch.dtype:
        return self.latent_mean.dtype

    def encode(self, frames: Tensor) -> Tensor:
        """[B, 1 + 4k, H, W, 3] uint8 to [B, C, 1 + k, h, w], at about unit scale."""
        raise NotImplementedError

    def decode(self, latents: Tensor, last: int) -> Tensor:
        """The clip's `last` frames, [B, last, H, W, 3] uint8."""
        raise NotImplementedError

    def loss(self, pool: ClipPool, batch: int) -> BatchLoss:
        """A function from the share of the fit that is done to the loss of a new batch."""
        raise NotImplementedError

    def batch_standardised(self, raw: Tensor) -> Tensor:
        """Uses the batch's own statistics, so that growing the latents cannot outrun the noise."""
        variance, mean = torch.var_mean(raw, dim=(0, 2, 3), keepdim=True)
        scale = (variance + 1e-6).sqrt()
        self.latent_mean.lerp_(mean[0].detach(), STATISTICS_MOMENTUM)
        self.latent_scale.lerp_(scale[0].detach(), STATISTICS_MOMENTUM)
        return (raw - mean) / scale


class BlockCodec(Codec):
    """Blocks are independent, so a latent can be carried over and any frame decoded alone."""

    encoder: nn.Module
    trained_frames = FRAMES_PER_LATENT
    """How many of a block's last frames its decoder must learn from, to draw all four."""

    def encode(self, frames: Tensor) -> Tensor:
        first = frames[:, :1].expand(-1, FRAMES_PER_LATENT - 1, -1, -1, -1)
        blocks = torch.cat([first, frames], dim=1).view(-1, FRAMES_PER_LATENT, *frames.shape[2:])
        return self.encode_blocks(blocks).unflatten(0, (len(frames), -1)).transpose(1, 2)

    def decode(self, latents: Tensor, last: int) -> Tensor:
        needed = latents[:, :, -last // FRAMES_PER_LATENT :].transpose(1, 2).flatten(0, 1)
        blocks = self.decode_blocks(needed, min(last, FRAMES_PER_LATENT))
        return to_pixels(blocks.reshape(len(latents), -1, *blocks.shape[2:])[:, -last:])

    def encode_overlapping(self, frames: Tensor, blocks: Tensor) -> Tensor:
        """Encode [B, 4] indices into [N, H, W, 3] frames, where blocks may share frames."""
        return self.encode_blocks(frames[blocks])

    def encode_blocks(self, blocks: Tensor) -> Tensor:
        """[B, 4, H, W, 3] uint8 to [B, C, h, w]."""
        raise NotImplementedError

    def decode_blocks(self, latents: Tensor, last: int = FRAMES_PER_LATENT) -> Tensor:
        """[B, C, h, w] to each block's `last` frames, [B, last, H, W, 3] in about [-1, 1]."""
        raise NotImplementedError

    @property
    def latent_noise(self) -> float:
        """The largest standard deviation of the noise on the latents that the decoder trains on."""
        return MAX_LATENT_NOISE

    def decoder_loss(self, pool: ClipPool, batch: int) -> BatchLoss:
        """Freezes the encoder, so that the latents stay as they are."""
        self.encoder.requires_grad_(False)
        frames, noise = self.trained_frames, self.latent_noise

        def loss(_done: Tensor) -> Tensor:
            blocks = pool.draw(batch, FRAMES_PER_LATENT)
            with mixed_precision(pool.device):
                with torch.no_grad():
                    latents = self.encode_blocks(blocks).float()
                decoded = self.decode_blocks(with_noise(latents, noise), frames)
            return picture_loss(decoded.float() - from_pixels(blocks[:, -frames:]))

        return loss


def with_noise(values: Tensor, most: float = MAX_LATENT_NOISE) -> Tensor:
    """Each row gets Gaussian noise with a standard deviation of its own, up to `most`."""
    level = torch.rand(len(values), *[1] * (values.ndim - 1), device=values.device) * most
    return values + level * torch.randn_like(values)


def picture_loss(error: Tensor) -> Tensor:
    return error.square().mean() + ABSOLUTE_ERROR_WEIGHT * error.abs().mean()


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(F.silu(self.first(F.silu(x))))
