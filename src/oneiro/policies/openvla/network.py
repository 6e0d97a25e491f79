"""OpenVLA-OFT's network."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oneiro.backend.recompute import Layers
from oneiro.nn.layers import EPSILON, computing
from oneiro.nn.sizes import VitSize
from oneiro.nn.vit import Vit
from oneiro.policies.vla.decoder import DecoderLayer, DecoderSize, RmsNorm, rotation


@dataclass(frozen=True)
class OpenVlaSize:
    dino: VitSize
    siglip: VitSize
    """Both towers leave out their last block, which is stored but never run."""
    projector: int
    llama: DecoderSize
    vocabulary: int
    bins: int = 256
    epsilon: float = EPSILON


RELEASED = OpenVlaSize(
    VitSize(1024, 23, 16, 4096, patch=14, grid=16, registers=4),
    VitSize(1152, 26, 16, 4304, patch=14, grid=16),
    projector=8704,
    llama=DecoderSize(4096, 32, 32, 32, 128, 11008),
    vocabulary=32064,
)


class OpenVlaNetwork(nn.Module):
    def __init__(self, size: OpenVlaSize) -> None:
        super().__init__()
        self.size, width = size, size.llama.width
        self.dino, self.siglip = Vit(size.dino, "none"), Vit(size.siglip, "none")
        self.fc1 = nn.Linear(size.dino.width + size.siglip.width, size.projector)
        self.fc2, self.fc3 = nn.Linear(size.projector, width), nn.Linear(width, width)
        self.embedding = nn.Embedding(size.vocabulary, width)
        norm = partial(RmsNorm, epsilon=size.epsilon)
        self.layers = Layers(
            DecoderLayer(size.llama, norm, F.silu) for _ in range(size.llama.layers)
        )
        self.norm = norm(width)
        self.action_head = nn.Linear(width, size.bins, bias=False)  # Those rows of `lm_head`.

    def features(self, images: Tensor) -> Tensor:
        """[B, 6, side, side], normalised once for each tower, to [B, patches, both widths]."""
        return torch.cat([self.dino(images[:, :3]), self.siglip(images[:, 3:])], dim=2)

    def project(self, features: Tensor) -> Tensor:
        return self.fc3(F.gelu(self.fc2(F.gelu(self.fc1(features)))))

    def forward(self, images: Tensor, tokens: Tensor, mask: Tensor, count: int) -> Tensor:
        """[B, V, 6, side, side] and [B, S] (BOS, padding, prompt) to [B, count, bins] logits."""
        with computing(self.embedding.weight):
            return self.action_head(self.hidden(images, tokens, mask, count)).float()

    def hidden(
        self,
        images: Tensor,
        tokens: Tensor,
        mask: Tensor,
        count: int,
        state: Tensor | None = None,
        stop: int | None = None,
    ) -> Tensor:
        """[B, count, width]. A [B, 1, width] `state` follows the images, and `stop` ends all."""
        x, mask = self.embed(self.features(images.flatten(0, 1)), tokens, mask, count, state, stop)
        turn = rotation(mask.cumsum(dim=1) - 1, self.size.llama.head_size)
        for layer in self.layers:
            x = self.layers.run(layer, x, turn, mask)[0]
        # As in a causal model, each token is read one place before its own.
        return self.norm(x[:, -count - 1 - (stop is not None) :][:, :count])[0]

    def embed(
        self,
        features: Tensor,
        tokens: Tensor,
        mask: Tensor,
        count: int,
        state: Tensor | None = None,
        stop: int | None = None,
    ) -> tuple[Tensor, Tensor]:
        """From all views' `features`, the [B, T, width] input of the first layer and its mask."""
        words = self.embedding(tokens)
        seen = self.project(features).to(words.dtype)
        seen = seen.unflatten(0, (len(tokens), -1)).flatten(1, 2)
        if state is not None:
            seen = torch.cat([seen, state.to(words.dtype)], dim=1)
        ending = words.new_zeros(len(tokens), count, words.shape[2])
        if stop is not None:
            ending = torch.cat([ending, self.embedding(torch.full_like(tokens[:, :1], stop))], 1)
        x = torch.cat([words[:, :1], seen, words[:, 1:], ending], dim=1)
        return x, F.pad(mask[:, 1:], (1 + seen.shape[1], ending.shape[1]), value=True)
