"""The layers of the Wan2.2 VAE. Videos are [B, C, T, H, W].

A clip runs in two passes: its first frame alone, then the rest. All that the rest needs from
the first frame is in a `Past`, which an episode can therefore keep and a group can share.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Past:
    """The first frame's input to each temporal layer, in the order in which they run."""

    def __init__(self, inputs: Sequence[Tensor] | None = None) -> None:
        self.is_first_frame = inputs is None
        self.inputs = list(inputs or ())
        self._unread = iter(self.inputs)

    def recall(self) -> Tensor:
        return next(self._unread)


class CausalConv(nn.Conv3d):
    """3 x 3 x 3, with zeros before the first frame."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, padding=(0, 1, 1))

    def forward(self, x: Tensor, past: Past) -> Tensor:  # type: ignore[override]
        if past.is_first_frame:
            past.inputs.append(x)
            return F.conv3d(x, self.weight[:, :, -1:], self.bias, padding=(0, 1, 1))
        first = past.recall()
        return super().forward(torch.cat([torch.zeros_like(first), first, x], dim=2))


class Norm(nn.Module):
    def __init__(self, width: int, axes: int = 3) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(width, *[1] * axes))

    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x, dim=1) * (len(self.gamma) ** 0.5 * self.gamma)


class Chain(nn.Sequential):
    """Hands the `Past` to the layers that take one."""

    def forward(self, x: Tensor, past: Past) -> Tensor:  # type: ignore[override]
        for layer in self:
            x = layer(x, past) if isinstance(layer, TEMPORAL_LAYERS) else layer(x)
        return x


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        # The released names leave a gap where training had dropout.
        self.residual = Chain(
            *(Norm(inputs), nn.SiLU(), CausalConv(inputs, outputs)),
            *(Norm(outputs), nn.SiLU(), nn.Identity(), CausalConv(outputs, outputs)),
        )
        self.shortcut = nn.Conv3d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x: Tensor, past: Past) -> Tensor:
        return self.residual(x, past) + self.shortcut(x)


class FrameAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = Norm(width, axes=2)
        self.to_qkv, self.proj = nn.Conv2d(width, 3 * width, 1), nn.Conv2d(width, width, 1)

    def forward(self, x: Tensor) -> Tensor:
        frames = _as_frames(x)
        pixels = self.to_qkv(self.norm(frames)).flatten(2).transpose(1, 2).contiguous()
        attended = F.scaled_dot_product_attention(*pixels[:, None].chunk(3, dim=3))
        change = self.proj(attended[:, 0].transpose(1, 2).reshape(frames.shape))
        return x + _as_video(change, len(x))


class Down(nn.Module):
    def __init__(self, width: int, temporal: bool) -> None:
        super().__init__()
        self.resample = nn.Sequential(nn.ZeroPad2d((0, 1, 0, 1)), nn.Conv2d(width, width, 3, 2))
        self.time_conv = nn.Conv3d(width, width, (3, 1, 1), (2, 1, 1)) if temporal else None

    def forward(self, x: Tensor, past: Past) -> Tensor:
        x = _as_video(self.resample(_as_frames(x)), len(x))
        if self.time_conv is None:
            return x
        if past.is_first_frame:
            past.inputs.append(x)
            return x
        return self.time_conv(torch.cat([past.recall(), x], dim=2))


class Up(nn.Module):
    def __init__(self, width: int, temporal: bool) -> None:
        super().__init__()
        self.resample = nn.Sequential(
            nn.Upsample(scale_factor=2), nn.Conv2d(width, width, 3, padding=1)
        )
        self.time_conv = nn.Conv3d(width, 2 * width, (3, 1, 1)) if temporal else None

    def forward(self, x: Tensor, past: Past) -> Tensor:
        if self.time_conv is not None and not past.is_first_frame:
            # Unlike every other layer, this one sees zeros in place of the first frame.
            halves = self.time_conv(F.pad(x, (0, 0, 0, 0, 2, 0))).chunk(2, dim=1)
            x = torch.stack(halves, dim=3).flatten(2, 3)
        return _as_video(self.resample(_as_frames(x)), len(x))


class EncoderStage(nn.Module):
    def __init__(self, inputs: int, outputs: int, spatial: bool, temporal: bool) -> None:
        super().__init__()
        self._outputs, self._spatial, self._temporal = outputs, spatial, temporal
        self.downsamples = Chain(ResidualBlock(inputs, outputs), ResidualBlock(outputs, outputs))
        if spatial:
            self.downsamples.append(Down(outputs, temporal))

    def forward(self, x: Tensor, past: Past) -> Tensor:
        return self.downsamples(x, past) + (self.pooled(x, past) if self._spatial else x)

    def pooled(self, x: Tensor, past: Past) -> Tensor:
        """Fold each cell into channels, and average runs of those."""
        frames = 2 if self._temporal else 1
        if past.is_first_frame:
            x = F.pad(x, (0, 0, 0, 0, frames - 1, 0))
        cells = x.unflatten(4, (-1, 2)).unflatten(3, (-1, 2)).unflatten(2, (-1, frames))
        folded = cells.permute(0, 1, 3, 5, 7, 2, 4, 6).flatten(1, 4)
        return folded.unflatten(1, (self._outputs, -1)).mean(dim=2)


class DecoderStage(nn.Module):
    def __init__(self, inputs: int, outputs: int, spatial: bool, temporal: bool) -> None:
        super().__init__()
        self._outputs, self._spatial, self._temporal = outputs, spatial, temporal
        self.upsamples = Chain(*(ResidualBlock(n, outputs) for n in (inputs, outputs, outputs)))
        if spatial:
            self.upsamples.append(Up(outputs, temporal))

    def forward(self, x: Tensor, past: Past) -> Tensor:
        learned = self.upsamples(x, past)
        return learned + self._spread(x, past) if self._spatial else learned

    def _spread(self, x: Tensor, past: Past) -> Tensor:
        """Repeat each channel, and unfold the repeats into a cell."""
        frames = 2 if self._temporal else 1
        repeats = 4 * frames * self._outputs // x.shape[1]
        cells = x.repeat_interleave(repeats, dim=1).unflatten(1, (-1, frames, 2, 2))
        video = cells.permute(0, 1, 5, 2, 6, 3, 7, 4).flatten(6, 7).flatten(4, 5).flatten(2, 3)
        return video[:, :, -1:] if past.is_first_frame else video


TEMPORAL_LAYERS = (CausalConv, ResidualBlock, Down, Up, EncoderStage, DecoderStage)


def _as_frames(video: Tensor) -> Tensor:
    return video.transpose(1, 2).flatten(0, 1)


def _as_video(frames: Tensor, clips: int) -> Tensor:
    return frames.unflatten(0, (clips, -1)).transpose(1, 2)
