"""The dynamics: WoVR's action-conditioned video DiT, at any size, with its tensor names."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Protocol, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oneiro.backend.recompute import Layers
from oneiro.world_model.video.codecs.config import PATCH
from oneiro.world_model.video.config import (
    CLEAN_LATENTS,
    FRAMES_PER_LATENT,
    NEW_LATENTS,
    WINDOW_FRAMES,
    DynamicsConfig,
)
from oneiro.world_model.video.dit_block import Block, mlp, modulate, rotary_turns

LATENTS = CLEAN_LATENTS + NEW_LATENTS

Denoiser = Callable[[Tensor, Tensor, int], Tensor]
"""`DiT.forward`, less its actions."""


class Dynamics(Protocol):
    """What sampling needs. The actions stay the same through all of a chunk's steps."""

    config: DynamicsConfig

    def given(self, actions: Tensor) -> Denoiser: ...


def action_layers(width: int, action_size: int) -> nn.ModuleDict:
    """All of the DiT that depends on the robot's actions, under its names."""
    tokens = mlp(action_size, width, width, nn.GELU())
    groups = mlp(FRAMES_PER_LATENT * action_size, 4 * width, width, nn.SiLU())
    return nn.ModuleDict({"action_mlp1": tokens, "action_mlp2": groups})


class OutputHead(nn.Module):
    def __init__(self, width: int, outputs: int) -> None:
        super().__init__()
        self.head = nn.Linear(width, outputs)
        self.modulation = nn.Parameter(torch.randn(1, 2, width) / width**0.5)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        shift, scale = (condition[:, :, None] + self.modulation).split(1, dim=2)
        return self.head(modulate(x, shift, scale))


class DiT(nn.Module):
    """Actions enter twice: as tokens for cross-attention, and in each frame's modulation."""

    def __init__(
        self, config: DynamicsConfig, latent_shape: tuple[int, int, int], action_size: int
    ) -> None:
        super().__init__()
        self.config, width = config, config.width
        channels, rows, columns = latent_shape
        self.grid = (LATENTS, rows // PATCH, columns // PATCH)
        patch = (1, PATCH, PATCH)
        self.patch_embedding = nn.Conv3d(channels, width, patch, stride=patch)
        self.action_mlp1, self.action_mlp2 = action_layers(width, action_size).values()
        self.time_embedding = mlp(config.time_features, width, width, nn.SiLU())
        self.time_projection = nn.Sequential(nn.SiLU(), nn.Linear(width, 6 * width))
        self.blocks = Layers(Block(width, config.heads, config.ffn) for _ in range(config.blocks))
        self.head = OutputHead(width, channels * PATCH**2)
        if config.learned_positions:
            tokens = self.grid[1] * self.grid[2]
            self.token_positions = nn.Parameter(torch.randn(LATENTS, tokens, width) * 0.2)
            self.action_positions = nn.Parameter(torch.randn(WINDOW_FRAMES, width) * 0.2)
        if config.memory_shortcut:
            self.memory_embedding = nn.Linear(channels * PATCH**2, width)

    @property
    def layers(self) -> list[Block]:
        return cast(list[Block], list(self.blocks))

    def forward(self, latents: Tensor, timestep: Tensor, actions: Tensor, first: int = 0) -> Tensor:
        """[B, C, 4, h, w] latents, [B] timesteps and [B, 13, D] actions to [B, C, 4 - first, h, w].

        Asking only for the frames from `first` on saves part of the last block.
        """
        x, condition, modulation = self.embed(latents, timestep, actions)
        context, turns = self.context(actions)[:, None], self.turns(x.device)
        # Blocks held in bf16 need no autocast, which would double their traffic around each norm.
        in_bf16 = self.layers[0].modulation.dtype == x.dtype == torch.bfloat16
        with torch.autocast(x.device.type, enabled=False) if in_bf16 else nullcontext():
            for block in self.blocks:
                skipped = first if block is self.blocks[-1] else 0
                x = self.blocks.run(block, x, context, modulation, turns, skipped)
        return self.project(x, condition[:, first:], latents)

    def given(self, actions: Tensor) -> Denoiser:
        return lambda latents, timestep, first: self(latents, timestep, actions, first)

    def context(self, actions: Tensor) -> Tensor:
        """[B, 13, width] tokens for cross-attention."""
        tokens = self.action_mlp1(actions)
        return tokens + self.action_positions if self.config.learned_positions else tokens

    def embed(self, latents: Tensor, timestep: Tensor, actions: Tensor) -> tuple[Tensor, ...]:
        """[B, 4, N, width] tokens, [B, 4, width] conditions and [B, 4, 6, width] modulation."""
        x, condition = self._tokens(latents, timestep), self._condition(timestep, actions)
        if self.config.learned_positions:
            x = x + self.token_positions
        return x, condition, self.time_projection(condition).unflatten(-1, (6, -1))

    def turns(self, device: torch.device) -> Tensor:
        return rotary_turns(self.grid, self.config.width // self.config.heads, device)

    def project(self, x: Tensor, condition: Tensor, latents: Tensor) -> Tensor:
        """The last block's tokens as latents."""
        patches = self.head(x, condition)
        cells = patches.view(*patches.shape[:2], *self.grid[1:], PATCH, PATCH, -1)
        output = cells.permute(0, 6, 1, 2, 4, 3, 5).flatten(5, 6).flatten(3, 4)
        if self.config.prediction == "change":
            return output + latents[:, :, CLEAN_LATENTS - 1 : CLEAN_LATENTS]
        return output

    def _tokens(self, latents: Tensor, timestep: Tensor) -> Tensor:
        """[B, 4, N, width]. A convolution whose stride is its size is a faster linear layer."""
        cells = latents.unflatten(4, (-1, PATCH)).unflatten(3, (-1, PATCH))
        patches = cells.permute(0, 2, 3, 5, 1, 4, 6).flatten(4).flatten(2, 3)
        weight, bias = self.patch_embedding.weight.flatten(1), self.patch_embedding.bias
        if not self.config.memory_shortcut:
            return F.linear(patches, weight, bias)
        clean, noisy = patches.split([CLEAN_LATENTS, NEW_LATENTS], dim=1)
        # Pure noise says nothing, and would only drown the memory.
        signal = (1 - timestep / 1000).to(noisy.dtype)[:, None, None, None]
        generated = F.linear(noisy * signal, weight, bias) + self.memory_embedding(clean[:, -1:])
        return torch.cat([F.linear(clean, weight, bias), generated], dim=1)

    def _condition(self, timestep: Tensor, actions: Tensor) -> Tensor:
        half, device = self.config.time_features // 2, timestep.device
        exponents = torch.arange(half, dtype=torch.float64, device=device) / half
        frequencies = torch.exp(-math.log(10000) * exponents)
        is_new = torch.arange(LATENTS, device=device) >= CLEAN_LATENTS
        angles = (timestep.double()[:, None] * is_new)[..., None] * frequencies
        sinusoids = torch.cat([angles.cos(), angles.sin()], dim=-1).to(actions.dtype)
        # The anchor's latent covers one frame, so its action fills a whole group.
        padded = torch.cat([actions[:, :1].expand(-1, FRAMES_PER_LATENT - 1, -1), actions], dim=1)
        groups = padded.view(len(actions), LATENTS, -1)
        return self.time_embedding(sinusoids) + self.action_mlp2(groups)
