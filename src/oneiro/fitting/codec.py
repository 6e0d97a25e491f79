"""Training the codecs whose latent is a grid: the light one and the Wan VAE."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from oneiro.backend.device import mixed_precision
from oneiro.backend.inputs import from_pixels
from oneiro.episodes.episode import Episode
from oneiro.fitting.latents import window_frames
from oneiro.training.fit_loop import BatchLoss
from oneiro.world.codecs.base import Codec
from oneiro.world.codecs.light import LightCodec
from oneiro.world.codecs.wan import WanCodec
from oneiro.world.config import CHUNK, FRAMES_PER_LATENT, WINDOW_FRAMES

# Decoding must forgive the errors of the dynamics. Noise also keeps the latents smooth.
MAX_LATENT_NOISE = 0.3
STATISTICS_RATE = 0.05
ABSOLUTE_ERROR_WEIGHT = 0.05
WAN_BLOCKS_PER_CLIP = 4


class ClipPool:
    """Frames on the device, from which single cameras' clips are drawn."""

    def __init__(self, episodes: Iterable[Episode], device: torch.device) -> None:
        frames, clips, offset = [], [], 0
        for episode in episodes:
            steps = np.arange(-CHUNK, len(episode) - CHUNK)
            clips.append(offset + window_frames(steps, len(episode)))
            frames.append(torch.as_tensor(episode.frames, device=device))
            offset += len(episode)
        self._frames = torch.cat(frames)  # [N, V, H, W, 3]
        self._clips = torch.as_tensor(np.concatenate(clips), device=device)  # [N, 13]

    def spread(self, count: int) -> Tensor:
        """Up to `count` moments from all over the pool, each view on its own: [N, H, W, 3]."""
        return self._frames[:: -(-len(self._frames) // count)].flatten(0, 1)

    def draw(self, count: int, last: int = 1 + FRAMES_PER_LATENT) -> Tensor:
        """The `last` frames of windows that end anywhere in an episode: [count, last, H, W, 3]."""
        device = self._frames.device
        clips = self._clips[torch.randint(len(self._clips), (count,), device=device), -last:]
        return self._frames[clips, torch.randint(self._frames.shape[1], (count, 1), device=device)]


def codec_loss(
    codec: LightCodec, pool: ClipPool, batch: int, teacher: Codec | None = None
) -> BatchLoss:
    """With a `teacher`, the codec learns to write and to read the teacher's latents."""

    def loss(_done: Tensor) -> Tensor:
        clips = pool.draw(batch, FRAMES_PER_LATENT if teacher is None else WINDOW_FRAMES)
        blocks = clips[:, -FRAMES_PER_LATENT:]
        with mixed_precision(clips.device):
            if teacher is None:
                latents, mismatch = _standardise(codec, codec.raw_latents(blocks).float()), 0.0
            else:
                with torch.no_grad():
                    latents = teacher.encode(clips)[:, :, -1].float()
                mismatch = F.mse_loss(codec.encode_blocks(blocks).float(), latents)  # type: ignore[assignment]
            level = torch.rand(batch, 1, 1, 1, device=clips.device) * MAX_LATENT_NOISE
            decoded = codec.decode_blocks(latents + level * torch.randn_like(latents))
        return picture_loss(decoded.float() - from_pixels(blocks)) + mismatch

    return loss


def wan_loss(codec: WanCodec, pool: ClipPool, batch: int) -> BatchLoss:
    """On whole windows, since each latent is decoded with all that came before it."""
    clips = max(1, batch // WAN_BLOCKS_PER_CLIP)

    def loss(_done: Tensor) -> Tensor:
        pictures = from_pixels(pool.draw(clips, WINDOW_FRAMES))
        with mixed_precision(pictures.device):
            raw = codec.raw_latents(pictures).float()
            latents = _standardise(codec, raw.flatten(2, 3)).view_as(raw)
            level = torch.rand(clips, 1, 1, 1, 1, device=raw.device) * MAX_LATENT_NOISE
            decoded = codec.decode_pictures(latents + level * torch.randn_like(latents))
        return picture_loss(decoded.float() - pictures)

    return loss


def picture_loss(error: Tensor) -> Tensor:
    return error.square().mean() + ABSOLUTE_ERROR_WEIGHT * error.abs().mean()


def _standardise(codec: Codec, raw: Tensor) -> Tensor:
    """Use the batch's own statistics, so that growing the latents cannot outrun the noise."""
    variance, mean = torch.var_mean(raw, dim=(0, 2, 3), keepdim=True)
    scale = (variance + 1e-6).sqrt()
    codec.latent_mean.lerp_(mean[0].detach(), STATISTICS_RATE)
    codec.latent_scale.lerp_(scale[0].detach(), STATISTICS_RATE)
    return (raw - mean) / scale
