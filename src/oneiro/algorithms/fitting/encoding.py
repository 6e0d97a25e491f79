"""Turning episodes into latents.

With independent blocks, every frame has the latent of the four that end there. A causal codec's
latents depend on their whole window. Then an episode has its anchor, and the other three latents
of a window at every other step.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from oneiro.backend.device import mixed_precision
from oneiro.backend.inputs import TEXT_FEATURES, text_features
from oneiro.backend.passes import InPasses
from oneiro.backend.weights import CPU
from oneiro.data.episode import Episode
from oneiro.world_model.video.codecs.base import BlockCodec
from oneiro.world_model.video.codecs.clips import frames_per_pass, window_frames
from oneiro.world_model.video.config import FRAMES_PER_LATENT, WINDOW_FRAMES, WorldConfig
from oneiro.world_model.video.dit import LATENTS
from oneiro.world_model.video.model import World

WAITING_PIXELS = 2**22
MOST_BLOCKS = 1024
WINDOW_STRIDE = 2

Encoded = dict[str, Tensor]
"""Some episodes, end to end: all that the dynamics and the reward model learn from."""


def latent_bytes(config: WorldConfig) -> float:
    """For each frame."""
    latents = 3 / WINDOW_STRIDE if config.codec.settings.causal else 1
    return 2 * latents * math.prod(config.latent_shape)


def encoded_bytes(config: WorldConfig, frames: int) -> int:
    """Of one episode, with its actions and the three indices that name each window."""
    once = 4 * TEXT_FEATURES + 3 * config.spec.pixels * config.codec.settings.causal
    return int(once + frames * (latent_bytes(config) + 4 * config.spec.action.size + 24))


@torch.no_grad()
def encode_episodes(world: World, episodes: Iterable[Episode]) -> Encoded:
    whole, pixels = world.config.codec.settings.causal, world.config.spec.pixels
    encode = _encode_windows if whole else _encode_blocks
    enough = max(WAITING_PIXELS // pixels, frames_per_pass(pixels, world.device))
    parts: dict[str, list[Tensor]] = defaultdict(list)
    waiting: list[np.ndarray] = []
    for episode in episodes:
        waiting.append(episode.frames)
        if sum(map(len, waiting)) >= enough:
            parts["latents"].append(encode(world, waiting))
            waiting = []
        parts["actions"].append(torch.tensor(episode.actions))
        parts["success"].append(torch.tensor(episode.success))
        parts["lengths"].append(torch.tensor([len(episode)]))
        parts["text"].append(text_features([episode.instruction], CPU))
        if episode.rest is not None:
            parts["rests"].append(torch.tensor(episode.rest[None]))
        parts["first_frames"].append(torch.tensor(episode.frames[: int(whole)]))
    if waiting:
        parts["latents"].append(encode(world, waiting))
    return {name: torch.cat(values) for name, values in parts.items()}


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
        passes = InPasses(lambda part: (world.encode(frames[part]).half(),), size, "encode")
        latents = torch.cat([passes(part)[0] for part in padded.split(size)])
    return latents[: len(windows)].transpose(1, 2)[torch.as_tensor(np.concatenate(kept))]


def _encode_blocks(world: World, episodes: list[np.ndarray]) -> Tensor:
    """[N, C, V * h, w] fp16 for the N frames of some [T, V, H, W, 3] episodes."""
    lengths = [len(frames) for frames in episodes]
    firsts = np.repeat(np.cumsum(lengths) - lengths, lengths)
    blocks = np.arange(len(firsts))[:, None] + np.arange(1 - FRAMES_PER_LATENT, 1)
    indices = torch.as_tensor(np.maximum(blocks, firsts[:, None]), device=world.device)
    frames = torch.as_tensor(np.concatenate(episodes), device=world.device)
    codec, latents = cast(BlockCodec, world.codec), []
    size = min(MOST_BLOCKS, frames_per_pass(frames[0, 0].numel() // 3, frames.device))
    for part in indices.split(size):
        first, last = int(part[0, 0]), int(part[-1, -1])
        with mixed_precision(world.device):
            views = [
                codec.encode_overlapping(view, part - first)
                for view in frames[first : last + 1].unbind(1)
            ]
        latents.append(torch.cat(views, dim=2).half())
    return torch.cat(latents)
