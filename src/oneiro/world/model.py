"""A world: codec, dynamics and success head, and its folder."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from oneiro.backend.weights import load_module, save_weights
from oneiro.core.errors import OneiroError
from oneiro.core.files import read_document, write_document
from oneiro.world import flow
from oneiro.world.codecs.base import BlockCodec
from oneiro.world.codecs.light import LightCodec
from oneiro.world.codecs.points import PointCodec
from oneiro.world.config import WORLD_FILE, WorldConfig
from oneiro.world.dit import DiT
from oneiro.world.heads import SuccessHead


def _build_codec(config: WorldConfig) -> BlockCodec:
    if config.codec.kind == "points":
        return PointCodec(config.codec.points, config.spec.height, config.spec.width)
    return LightCodec(config.codec.light)


def _part_builders(config: WorldConfig) -> dict[str, Callable[[], Any]]:
    return {
        "codec": lambda: _build_codec(config),
        "dynamics": lambda: DiT(config.dynamics, config.latent_shape, config.spec.action.size),
        "head": lambda: SuccessHead(config.head, config.latent_shape[0]),
    }


class World(nn.Module):
    """Each view passes through the codec alone. The dynamics see them stacked, top to bottom."""

    action_center: Tensor
    action_scale: Tensor

    def __init__(
        self, config: WorldConfig, codec: BlockCodec, dynamics: DiT, head: SuccessHead
    ) -> None:
        super().__init__()
        self.config, self.codec, self.dynamics, self.head = config, codec, dynamics, head
        action = config.spec.action
        self.register_buffer("action_center", torch.tensor(action.center), persistent=False)
        self.register_buffer("action_scale", torch.tensor(action.scale), persistent=False)

    @classmethod
    def untrained(cls, config: WorldConfig) -> World:
        return cls(config, **{name: build() for name, build in _part_builders(config).items()})

    @property
    def device(self) -> torch.device:
        return self.action_center.device

    @property
    def dtype(self) -> torch.dtype:
        return self.codec.latent_mean.dtype

    def cast(self, dtype: torch.dtype) -> World:
        """Change the networks' precision. Actions are still scaled in fp32."""
        for part in self.children():
            part.to(dtype)
        return self

    def encode(self, frames: Tensor) -> Tensor:
        """[B, 1 + 4k, V, H, W, 3] uint8 to [B, C, 1 + k, V * h, w]."""
        latents = self.codec.encode(frames.transpose(1, 2).flatten(0, 1))
        return latents.unflatten(0, (len(frames), -1)).permute(0, 2, 3, 1, 4, 5).flatten(3, 4)

    def decode(self, latents: Tensor, last: int) -> Tensor:
        """The clip's `last` frames, [B, last, V, H, W, 3] uint8."""
        views = latents.unflatten(3, (len(self.config.spec.cameras), -1)).permute(0, 3, 1, 2, 4, 5)
        frames = self.codec.decode(views.flatten(0, 1), last)
        return frames.unflatten(0, (len(latents), -1)).transpose(1, 2)

    def scale_actions(self, actions: Tensor) -> Tensor:
        return ((actions - self.action_center) / self.action_scale).clamp(-1, 1).to(self.dtype)

    def generate(self, clean: Tensor, actions: Tensor, noise: Tensor) -> Tensor:
        """From anchor and memory, and [B, 13, D] actions, the whole [B, C, 4, V * h, w] window."""
        scaled = self.scale_actions(actions)
        new = flow.sample(self.dynamics, clean, scaled, noise.to(clean.dtype), self.config.sampler)
        return torch.cat([clean, new], dim=2)

    def save(self, folder: Path) -> None:
        for name, part in self.named_children():
            save_weights(part, folder / f"{name}.safetensors", torch.float16)
        write_document(folder / WORLD_FILE, "world", self.config)


def read_world_config(folder: Path) -> WorldConfig:
    """What the world offers, without loading its weights."""
    if not (folder / WORLD_FILE).is_file():
        raise OneiroError(
            f"{folder} is not a world: it has no {WORLD_FILE}. "
            "Give a folder written by `oneiro fit world`."
        )
    return read_document(folder / WORLD_FILE, "world", WorldConfig)


def load_world(folder: Path, device: torch.device) -> World:
    config = read_world_config(folder)
    parts = {
        name: load_module(build, folder / f"{name}.safetensors")
        for name, build in _part_builders(config).items()
    }
    return World(config, **parts).to(device)
