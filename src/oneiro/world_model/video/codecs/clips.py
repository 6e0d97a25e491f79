"""The clips that a codec is trained on."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from oneiro.backend.device import scaled_to_card
from oneiro.backend.passes import InPasses
from oneiro.core.spec import MEMORY_FRAMES
from oneiro.data.episode import Episode
from oneiro.world_model.video.config import CHUNK, FRAMES_PER_LATENT, WINDOW_FRAMES

if TYPE_CHECKING:
    from oneiro.world_model.video.codecs.base import Codec

GPU_PASS_PIXELS, CPU_PASS_PIXELS = 2**25, 2**18


def frames_per_pass(pixels: int, device: torch.device) -> int:
    most = scaled_to_card(GPU_PASS_PIXELS, device) if device.type == "cuda" else CPU_PASS_PIXELS
    return max(1, most // pixels)


def window_frames(steps: np.ndarray, length: int) -> np.ndarray:
    """[N, 13] the frames of the windows at [N] `steps` of an episode."""
    rest = (steps[:, None] + np.arange(1 - MEMORY_FRAMES, 1 + CHUNK)).clip(0, length - 1)
    return np.pad(rest, ((0, 0), (1, 0)))


class ClipPool:
    """Frames on the device, from which single cameras' clips are drawn."""

    def __init__(
        self, episodes: Sequence[Episode], device: torch.device, teacher: Codec | None = None
    ) -> None:
        self.device, self._teacher = device, teacher
        self.teacher_latents: Tensor | None = None
        """[N, C, h, w] fp16: the teacher's last latent of every window."""
        if episodes:
            self.fill(episodes, sum(map(len, episodes)))

    def fill(self, episodes: Iterable[Episode], frames: int) -> None:
        """Hold these instead, which have at most that many `frames` in all."""
        clips, offset, self._frames = [], 0, torch.empty(0)
        for episode in episodes:
            steps = np.arange(-CHUNK, len(episode) - CHUNK)
            clips.append(offset + window_frames(steps, len(episode)))
            if not offset:
                shape = frames, *episode.frames.shape[1:]  # [N, V, H, W, 3]
                self._frames = torch.empty(shape, dtype=torch.uint8, device=self.device)
            self._frames[offset : offset + len(episode)] = torch.as_tensor(episode.frames)
            offset += len(episode)
        self._frames = self._frames[:offset]
        self._clips = torch.as_tensor(np.concatenate(clips), device=self.device)  # [N, 13]
        self.teacher_latents = self._last_latents(self._teacher) if self._teacher else None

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
