"""What every codec offers, and what those share that treat each block of four frames alone."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oneiro.backend.inputs import to_pixels
from oneiro.world.config import FRAMES_PER_LATENT


class Codec(nn.Module):
    """A clip of 1 + 4k frames has 1 + k latents: the first frame has one to itself."""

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


class BlockCodec(Codec):
    """Blocks are independent, so a latent can be carried over and any frame decoded alone."""

    frames_to_teach = FRAMES_PER_LATENT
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


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.second = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(F.silu(self.first(F.silu(x))))
