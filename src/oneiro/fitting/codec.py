"""Training the codecs whose latent is a grid: the light one and the Wan VAE."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from oneiro.backend.device import mixed_precision
from oneiro.backend.inputs import from_pixels
from oneiro.backend.passes import InPasses
from oneiro.episodes.episode import Episode
from oneiro.fitting.encoding import frames_per_pass, window_frames
from oneiro.training.fit_loop import BatchLoss
from oneiro.world.codecs.base import BlockCodec, Codec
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

    def __init__(
        self, episodes: Sequence[Episode], device: torch.device, teacher: Codec | None = None
    ) -> None:
        self.device, self._teacher = device, teacher
        self.taught: Tensor | None = None
        """[N, C, h, w] fp16: the teacher's last latent of every window."""
        if episodes:
            self.fill(episodes, sum(map(len, episodes)))

    def fill(self, episodes: Iterable[Episode], frames: int) -> None:
        """Hold these instead, which have that many `frames` in all."""
        clips, offset, self._frames = [], 0, torch.empty(0)
        for episode in episodes:
            steps = np.arange(-CHUNK, len(episode) - CHUNK)
            clips.append(offset + window_frames(steps, len(episode)))
            if not offset:
                shape = frames, *episode.frames.shape[1:]  # [N, V, H, W, 3]
                self._frames = torch.empty(shape, dtype=torch.uint8, device=self.device)
            self._frames[offset : offset + len(episode)] = torch.as_tensor(episode.frames)
            offset += len(episode)
        self._clips = torch.as_tensor(np.concatenate(clips), device=self.device)  # [N, 13]
        self.taught = self._last_latents(self._teacher) if self._teacher else None

    def __len__(self) -> int:
        return len(self._clips) * self._frames.shape[1]

    def spread(self, count: int) -> Tensor:
        """Up to `count` moments from all over the pool, each view on its own: [N, H, W, 3]."""
        return self._frames[:: -(-len(self._frames) // count)].flatten(0, 1)

    def choose(self, count: int) -> Tensor:
        return torch.randint(len(self), (count,), device=self.device)

    def take(self, numbers: Tensor, last: int) -> Tensor:
        """The `last` frames of windows that end anywhere in an episode: [B, last, H, W, 3]."""
        views = self._frames.shape[1]
        return self._frames[self._clips[numbers // views, -last:], numbers[:, None] % views]

    def draw(self, count: int, last: int = 1 + FRAMES_PER_LATENT) -> Tensor:
        return self.take(self.choose(count), last)

    @torch.no_grad()
    def _last_latents(self, codec: Codec) -> Tensor:
        frames = frames_per_pass(self._frames[0, 0, :, :, 0].numel(), self.device)

        def encode(numbers: Tensor) -> tuple[Tensor]:
            return (codec.encode(self.take(numbers, WINDOW_FRAMES))[:, :, -1].half(),)

        passes = InPasses(encode, max(1, frames // WINDOW_FRAMES))
        return passes(torch.arange(len(self), device=self.device))[0]


def codec_loss(codec: LightCodec, pool: ClipPool, batch: int) -> BatchLoss:
    """Where the pool has a teacher, this codec learns to write and to read that one's latents."""

    def loss(_done: Tensor) -> Tensor:
        numbers = pool.choose(batch)
        blocks = pool.take(numbers, FRAMES_PER_LATENT)
        with mixed_precision(pool.device):
            if pool.taught is None:
                latents, mismatch = _standardise(codec, codec.raw_latents(blocks).float()), 0.0
            else:
                own, theirs = codec.encode_blocks(blocks).float(), pool.taught[numbers].float()
                latents = torch.cat([own[: batch // 2], theirs[batch // 2 :]])
                mismatch = F.mse_loss(own, theirs)  # type: ignore[assignment]
            level = torch.rand(batch, 1, 1, 1, device=pool.device) * MAX_LATENT_NOISE
            decoded = codec.decode_blocks(latents + level * torch.randn_like(latents))
        return picture_loss(decoded.float() - from_pixels(blocks)) + mismatch

    return loss


def decoder_loss(codec: BlockCodec, pool: ClipPool, batch: int, noise: float) -> BatchLoss:
    """The latents stay as they are."""
    frames = codec.frames_to_teach

    def loss(_done: Tensor) -> Tensor:
        blocks = pool.draw(batch, FRAMES_PER_LATENT)
        with mixed_precision(pool.device):
            with torch.no_grad():
                latents = codec.encode_blocks(blocks).float()
            level = torch.rand(batch, 1, 1, 1, device=pool.device) * noise
            decoded = codec.decode_blocks(latents + level * torch.randn_like(latents), frames)
        return picture_loss(decoded.float() - from_pixels(blocks[:, -frames:]))

    return loss


def wan_loss(codec: WanCodec, pool: ClipPool, batch: int) -> BatchLoss:
    """On whole windows, since each latent is decoded with all that came before it."""
    clips = max(1, batch // WAN_BLOCKS_PER_CLIP)
    codec.store_channels_last()

    def loss(_done: Tensor) -> Tensor:
        frames = pool.draw(clips, WINDOW_FRAMES)
        with mixed_precision(pool.device):
            raw = codec.raw_latents(from_pixels(frames)).float()
            latents = _standardise(codec, raw.flatten(2, 3)).view_as(raw)
            latents, frames = _with_cuts(latents, frames)
            level = torch.rand(clips, 1, 1, 1, 1, device=raw.device) * MAX_LATENT_NOISE
            decoded = codec.decode_pictures(latents + level * torch.randn_like(latents))
        return picture_loss(decoded.float() - from_pixels(frames))

    return loss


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


def picture_loss(error: Tensor) -> Tensor:
    return error.square().mean() + ABSOLUTE_ERROR_WEIGHT * error.abs().mean()


def _standardise(codec: Codec, raw: Tensor) -> Tensor:
    """Use the batch's own statistics, so that growing the latents cannot outrun the noise."""
    variance, mean = torch.var_mean(raw, dim=(0, 2, 3), keepdim=True)
    scale = (variance + 1e-6).sqrt()
    codec.latent_mean.lerp_(mean[0].detach(), STATISTICS_RATE)
    codec.latent_scale.lerp_(scale[0].detach(), STATISTICS_RATE)
    return (raw - mean) / scale
