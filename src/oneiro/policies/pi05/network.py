"""pi0.5's network: PaliGemma reads the prefix, and an expert denoises actions beside it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oneiro.backend.recompute import Layers
from oneiro.nn.layers import EPSILON, computing
from oneiro.nn.sizes import VitSize
from oneiro.nn.vit import Vit
from oneiro.policies.vla.decoder import AdaptiveNorm, DecoderLayer, DecoderSize, RmsNorm, rotation

SHORTEST_PERIOD, LONGEST_PERIOD = 0.004, 4.0


@dataclass(frozen=True)
class Pi05Size:
    siglip: VitSize
    gemma: DecoderSize
    expert: DecoderSize
    vocabulary: int
    padded_action: int


RELEASED = Pi05Size(
    VitSize(1152, 27, 16, 4304, patch=14, grid=16),
    DecoderSize(2048, 18, 8, 1, 256, 16384),
    DecoderSize(1024, 18, 8, 1, 256, 4096),
    vocabulary=257152,
    padded_action=32,
)


class Prefix(NamedTuple):
    memory: Tensor
    """[B, T, layers, 2, key heads, head size] each layer's rotated keys, and its values"""
    mask: Tensor
    """[B, T]"""


class PaliGemma(nn.Module):
    def __init__(self, size: Pi05Size, gelu: str) -> None:
        super().__init__()
        self.size, width = size, size.gemma.width
        self.siglip = Vit(size.siglip, gelu)
        self.image_norm = nn.LayerNorm(size.siglip.width, EPSILON)
        self.projector = nn.Linear(size.siglip.width, width)
        self.embedding = nn.Embedding(size.vocabulary, width)
        nn.init.normal_(self.embedding.weight, std=width**-0.5)
        norm, activation = partial(RmsNorm, offset=1.0), partial(F.gelu, approximate=gelu)
        self.layers = Layers(
            DecoderLayer(size.gemma, norm, activation) for _ in range(size.gemma.layers)
        )
        self.norm = norm(width)

    def image_tokens(self, images: Tensor) -> Tensor:
        return self.projector(self.image_norm(self.siglip(images, self.projector.weight.dtype)))

    def embed(self, images: Tensor, tokens: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """[B, V, 3, side, side] and [B, S] to the [B, T, width] prefix and its mask."""
        words = self.embedding(tokens) * math.sqrt(self.size.gemma.width)
        seen = self.image_tokens(images.flatten(0, 1)).unflatten(0, (len(tokens), -1)).flatten(1, 2)
        x = torch.cat([seen.to(words.dtype), words], 1)
        return x, F.pad(mask, (seen.shape[1], 0), value=True)

    def forward(self, images: Tensor, tokens: Tensor, mask: Tensor) -> Prefix:
        with computing(self.embedding.weight):
            x, mask = self.embed(images, tokens, mask)
            turn, memories = rotation(mask.cumsum(dim=1) - 1, self.size.gemma.head_size), []
            *earlier, last = self.layers
            for layer in earlier:
                x, *memory = self.layers.run(layer, x, turn, mask)
                memories += memory
            # Nothing reads the last layer's output.
            memories += last.keys_and_values(last.norm1(x)[0], turn)  # type: ignore[operator]
        return Prefix(torch.stack(memories, dim=2).unflatten(2, (-1, 2)), mask)

    def idle_parts(self) -> list[nn.Module]:
        last = self.layers[-1].named_children()
        return [self.norm, *(part for name, part in last if name not in ("norm1", "k", "v"))]


class Expert(nn.Module):
    def __init__(self, size: Pi05Size, gelu: str) -> None:
        super().__init__()
        self.size, width = size.expert, size.expert.width
        self.action_in_proj = nn.Linear(size.padded_action, width)
        self.time_mlp_in, self.time_mlp_out = nn.Linear(width, width), nn.Linear(width, width)
        activation = partial(F.gelu, approximate=gelu)
        self.layers = Layers(
            DecoderLayer(size.expert, AdaptiveNorm, activation) for _ in range(size.expert.layers)
        )
        self.norm = AdaptiveNorm(width)
        self.action_out_proj = nn.Linear(width, size.padded_action)

    def forward(self, noisy: Tensor, time: Tensor, memory: Tensor, mask: Tensor) -> Tensor:
        """The velocity of [B, horizon, padded action] `noisy` at [B] `time`, given a `Prefix`."""
        x, condition = self.action_in_proj(noisy), self._condition(time)
        positions = mask.sum(dim=1, keepdim=True) + torch.arange(x.shape[1], device=x.device)
        turn = rotation(positions, self.size.head_size)
        mask = F.pad(mask, (0, x.shape[1]), value=True)
        with computing(self.action_in_proj.weight):
            for layer, earlier in zip(self.layers, memory.permute(2, 3, 0, 1, 4, 5), strict=True):
                x = self.layers.run(layer, x, turn, mask, earlier, condition)[0]
        return self.action_out_proj(self.norm(x, condition)[0])

    def _condition(self, time: Tensor) -> Tensor:
        shares = torch.linspace(0, 1, self.size.width // 2, dtype=torch.float64, device=time.device)
        periods = SHORTEST_PERIOD * torch.exp(math.log(LONGEST_PERIOD / SHORTEST_PERIOD) * shares)
        angles = 2 * math.pi * time.double()[:, None] / periods
        waves = torch.cat([angles.sin(), angles.cos()], dim=1).float()
        return F.silu(self.time_mlp_out(F.silu(self.time_mlp_in(waves))))


class Pi05Network(nn.Module):
    def __init__(self, size: Pi05Size, gelu: str) -> None:
        super().__init__()
        self.size, self.prefix, self.expert = size, PaliGemma(size, gelu), Expert(size, gelu)
