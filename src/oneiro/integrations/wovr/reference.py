"""What WoVR's own environment does differently from ours. `--reference` turns all of it on.

CodeWorld-Safe's shares only `WanPipelinePath`.
"""

from __future__ import annotations

from typing import cast

import numpy as np
import torch
from torch import Tensor

from oneiro.backend.noise import Place
from oneiro.core.interfaces import Noise, Observation
from oneiro.world_model.video.codecs.wan import WanCodec
from oneiro.world_model.video.config import CLEAN_LATENTS, SuccessRule
from oneiro.world_model.video.env import ImaginedEnv
from oneiro.world_model.video.imagination import Imagination
from oneiro.world_model.video.model import World
from oneiro.world_model.video.paths import PlainPath

REWARD_SCALE = 5.0


def round_trip(frames: Tensor) -> Tensor:
    """uint8 to [-1, 1] and back, truncating. It lowers the levels 1 to 63 by one."""
    # A tensor as the divisor: a GPU would multiply by a plain number's rounded reciprocal.
    signed = frames.float() / torch.full((), 255.0, device=frames.device) * 2 - 1
    return ((signed + 1) / 2 * 255).to(torch.uint8)


def to_model(frames: Tensor, dtype: torch.dtype) -> Tensor:
    """uint8 to [-1, 1], rounding to `dtype` after every operation."""
    return frames.to(dtype) * (2 / 255) - 1


def from_model(pictures: Tensor) -> Tensor:
    """[-1, 1] to uint8, truncating, in the pictures' own precision."""
    return ((pictures + 1) * 127.5).clamp(0, 255).to(torch.uint8)


def relative_rewards(success: Tensor, before: Tensor) -> Tensor:
    """Pays each change in [B, K] success bits, so a success that does not last is taken back."""
    return REWARD_SCALE * torch.cat([before[:, None], success], dim=1).float().diff(dim=1)


class FixedNoise:
    """The same draw for every chunk: seed 0, on the CPU, and over the clean latents too."""

    def __init__(self, world: World, place: Place) -> None:
        channels, *cells = world.config.latent_shape
        generator = torch.Generator().manual_seed(0)
        whole = torch.randn(place.total, channels, 2 * CLEAN_LATENTS, *cells, generator=generator)
        self._draws = whole[place.first :, :, CLEAN_LATENTS:].to(world.device)

    def normal(self, rows: np.ndarray, *shape: int) -> Tensor:
        return self._draws[torch.as_tensor(rows, device=self._draws.device)]


class WanPipelinePath(PlainPath):
    """Converts between pixels and the VAE's pictures with the rounding of Wan's own pipeline."""

    def encode(self, anchor: Tensor, memory: Tensor) -> Tensor:
        world, frames = self._world, torch.cat([anchor, memory], dim=1)
        pictures = to_model(world.split_frames(frames), world.dtype)
        return world.stack_latents(cast(WanCodec, world.codec).encode_pictures(pictures))

    def _draw(self, window: Tensor) -> Tensor:
        world = self._world
        pictures = cast(WanCodec, world.codec).decode_pictures(world.split_latents(window))
        return world.stack_frames(from_model(pictures))


class WovrPath(WanPipelinePath):
    def encode(self, anchor: Tensor, memory: Tensor) -> Tensor:
        return super().encode(round_trip(anchor), round_trip(memory))

    def noise(self, seed: int, place: Place) -> Noise:
        return FixedNoise(self._world, place)


class ReferenceEnv(ImaginedEnv):
    """WoVR's rules: one frame is a success, changes are paid, and a keyframe gets every step."""

    counts_earlier_steps = False

    def __init__(self, imagination: Imagination, horizon: int | None = None) -> None:
        # Two frames only make the environment remember the last chunk's final one.
        super().__init__(imagination, SuccessRule(frames=2), horizon)

    def _score(self, recent: Tensor, in_time: Tensor) -> tuple[Tensor, Tensor]:
        bits = recent > 0.5
        return bits[:, 1:], relative_rewards(bits[:, 1:], bits[:, 0])

    def _observe(self, rows: np.ndarray, frames: Tensor, state: Tensor) -> Observation[Tensor]:
        return super()._observe(rows, round_trip(frames), state)
