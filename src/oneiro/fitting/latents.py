"""Episodes as latents on the device, and the training windows cut from them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from oneiro.backend.device import mixed_precision
from oneiro.backend.inputs import text_features
from oneiro.core.spec import MEMORY_FRAMES
from oneiro.episodes.episode import Episode
from oneiro.world.codecs.base import BlockCodec
from oneiro.world.config import CHUNK, FRAMES_PER_LATENT, WINDOW_FRAMES
from oneiro.world.dit import LATENTS
from oneiro.world.model import World

GPU_PASS_PIXELS, CPU_PASS_PIXELS = 2**25, 2**18
WAITING_PIXELS = 2**25
MOST_BLOCKS = 1024
WINDOW_STRIDE = 2


def frames_per_pass(pixels: int, device: torch.device) -> int:
    return max(1, (GPU_PASS_PIXELS if device.type == "cuda" else CPU_PASS_PIXELS) // pixels)


class Windows(NamedTuple):
    latents: Tensor  # [B, C, 4, h, w]
    actions: Tensor  # [B, 13, D]
    success: Tensor  # [B, 8] for the generated frames
    text: Tensor  # [B, TEXT_FEATURES]


class LatentStore:
    """With independent blocks, it holds for every frame the latent of the four that end there.

    The Wan VAE's latents depend on their whole window. Then it holds each episode's anchor, and
    the other three latents of a window at every other step.
    """

    @torch.no_grad()
    def __init__(self, world: World, episodes: Iterable[Episode]) -> None:
        device, self._action = world.device, world.config.spec.action
        self.whole_windows = not isinstance(world.codec, BlockCodec)
        self.stride = WINDOW_STRIDE if self.whole_windows else 1
        encode = _encode_windows if self.whole_windows else _encode_blocks
        latents, actions, success, instructions, first_frames = [], [], [], [], []
        waiting: list[np.ndarray] = []
        for episode in episodes:
            waiting.append(episode.frames)
            if sum(map(len, waiting)) * world.config.spec.pixels >= WAITING_PIXELS:
                latents.append(encode(world, waiting))
                waiting = []
            actions.append(episode.actions)
            success.append(episode.success)
            instructions.append(episode.instruction)
            if self.whole_windows:
                first_frames.append(episode.frames[0].copy())
        self.latents = torch.cat(latents + ([encode(world, waiting)] if waiting else []))
        self.actions = torch.as_tensor(np.concatenate(actions), device=device)
        self.success = torch.as_tensor(np.concatenate(success), device=device)
        self.succeeded = torch.tensor([flags.any() for flags in success], device=device)
        self.lengths = torch.tensor([len(flags) for flags in success], device=device)
        self.offsets = self.lengths.cumsum(dim=0) - self.lengths
        self.first_frames = torch.as_tensor(np.array(first_frames), device=device)
        held = 1 + 3 * ((self.lengths - 1) // self.stride + 1)
        self._anchors = held.cumsum(dim=0) - held if self.whole_windows else self.offsets
        self.text = text_features(instructions, device)
        self._rest = torch.tensor(self._action.rest, device=device)
        self._is_absolute = torch.tensor(
            [k == "absolute" for k in self._action.kinds], device=device
        )

        # A window needs all its frames. Starts count thrice: every rollout passes through one.
        places = [
            (number, step)
            for number, flags in enumerate(success)
            for step in (0, 0, *range(0, len(flags) - CHUNK, self.stride))
            if step + CHUNK < len(flags)
        ]
        self.places = torch.tensor(places, device=device)

    def __len__(self) -> int:
        return len(self.lengths)

    def draw(self, count: int) -> Windows:
        chosen = torch.randint(len(self.places), (count,), device=self.places.device)
        return self.windows(*self.places[chosen].unbind(1))

    def windows(self, episodes: Tensor, steps: Tensor) -> Windows:
        """The windows in which the policy, at frame `steps`, takes its next eight actions.

        Steps are multiples of `stride`. Before an episode the robot rests, and after it the robot
        holds still.
        """
        device = episodes.device
        first, last = self.offsets[episodes, None], self.lengths[episodes, None] - 1
        anchors, later = self._anchors[episodes, None], torch.arange(3, device=device)
        if self.whole_windows:
            after = 1 + 3 * (steps[:, None].minimum(last) // self.stride) + later
        else:
            after = (steps[:, None] + FRAMES_PER_LATENT * later).minimum(last)
        frames = torch.cat([anchors, anchors + after], dim=1)

        taken = steps[:, None] + torch.arange(-MEMORY_FRAMES, CHUNK, device=device)  # [B, 12]
        rows = first + taken.clamp(min=0).minimum(last)
        actions = torch.where((taken < 0)[..., None], self._rest, self.actions[rows])
        actions = torch.where((taken > last)[..., None], actions * self._is_absolute, actions)
        return Windows(
            latents=self.latents[frames].transpose(1, 2).float(),
            actions=torch.cat([self._rest.expand(len(steps), 1, -1), actions], dim=1),
            success=self.success[rows[:, MEMORY_FRAMES:]],
            text=self.text[episodes],
        )


def window_frames(steps: np.ndarray, length: int) -> np.ndarray:
    """[N, 13] the frames of the windows at [N] `steps` of an episode."""
    rest = (steps[:, None] + np.arange(1 - MEMORY_FRAMES, 1 + CHUNK)).clip(0, length - 1)
    return np.pad(rest, ((0, 0), (1, 0)))


def _encode_windows(world: World, episodes: list[np.ndarray]) -> Tensor:
    """[N, C, V * h, w] fp16: for each episode its anchor, then three latents for each window."""
    numbers, kept, offset = [], [], 0
    for length in map(len, episodes):
        steps = np.arange(0, length, WINDOW_STRIDE)
        numbers.append(offset + window_frames(steps, length))
        kept.append((steps[:, None] == 0) | (np.arange(LATENTS) > 0))
        offset += length
    frames = torch.as_tensor(np.concatenate(episodes), device=world.device)
    windows = torch.as_tensor(np.concatenate(numbers), device=world.device)
    size = max(1, frames_per_pass(world.config.spec.pixels, world.device) // WINDOW_FRAMES)
    # On a GPU, each new batch size costs more than the padding.
    padded = F.pad(windows, (0, 0, 0, -len(windows) % size)) if frames.is_cuda else windows
    with mixed_precision(world.device):
        latents = torch.cat([world.encode(frames[part]).half() for part in padded.split(size)])
    return latents[: len(windows)].transpose(1, 2)[torch.as_tensor(np.concatenate(kept))]


def _encode_blocks(world: World, episodes: list[np.ndarray]) -> Tensor:
    """[N, C, V * h, w] fp16 for the N frames of some [T, V, H, W, 3] episodes."""
    codec, lengths = cast(BlockCodec, world.codec), [len(frames) for frames in episodes]
    firsts = np.repeat(np.cumsum(lengths) - lengths, lengths)
    blocks = np.arange(len(firsts))[:, None] + np.arange(1 - FRAMES_PER_LATENT, 1)
    indices = torch.as_tensor(np.maximum(blocks, firsts[:, None]), device=world.device)
    frames = torch.as_tensor(np.concatenate(episodes), device=world.device)
    encoded = []
    for part in indices.split(
        min(MOST_BLOCKS, frames_per_pass(frames[0, 0].numel() // 3, frames.device))
    ):
        first, last = int(part[0, 0]), int(part[-1, -1])
        with mixed_precision(world.device):
            views = [
                codec.encode_overlapping(view, part - first)
                for view in frames[first : last + 1].unbind(1)
            ]
        encoded.append(torch.cat(views, dim=2).half())
    return torch.cat(encoded)
