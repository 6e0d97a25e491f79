"""One block of the DiT. Tokens are [B, F, N, width]: F latent frames of N patches."""

from __future__ import annotations

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

EPSILON = 1e-6
FEW_QUERIES = 32


def mlp(inputs: int, hidden: int, outputs: int, activation: nn.Module) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), activation, nn.Linear(hidden, outputs))


def modulate(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return torch.addcmul(shift, F.layer_norm(x, x.shape[-1:], eps=EPSILON), 1 + scale)


@cache
def rotary_turns(grid: tuple[int, int, int], head_size: int, device: torch.device) -> Tensor:
    """The rotary position code over frame, row and column, as unit complex numbers.

    It is [frames, rows * columns, 1, head_size / 2]. It is not a buffer, since casting a model to
    bf16 would round it.
    """
    spatial = head_size // 6
    pairs = (head_size // 2 - 2 * spatial, spatial, spatial)
    positions = torch.meshgrid(*(torch.arange(n, dtype=torch.float64) for n in grid), indexing="ij")
    angles = torch.cat(
        [
            position[..., None] * 10000 ** (-torch.arange(count, dtype=torch.float64) / count)
            for position, count in zip(positions, pairs, strict=True)
        ],
        dim=-1,
    ).flatten(1, 2)
    return torch.polar(torch.ones_like(angles), angles)[:, :, None].to(device, torch.complex64)


def _rotate(x: Tensor, turns: Tensor) -> Tensor:
    """Turn each adjacent pair of channels in [B, frames, tokens, heads, head_size]."""
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns).flatten(-2).to(x.dtype)


def _attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    if not query.is_cuda or query.shape[2] > FEW_QUERIES:
        return F.scaled_dot_product_attention(query, key, value)
    # A GPU's fused kernels work in tiles of 64 tokens or more, which would be mostly empty.
    scores = query @ key.mT * query.shape[3] ** -0.5
    return scores.softmax(dim=3).to(value.dtype) @ value


class RmsNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        # The fused kernel needs weight and input in one dtype, which autocast does not arrange.
        return F.rms_norm(x, self.normalized_shape, self.weight.to(x.dtype), self.eps)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.q, self.k, self.v, self.o = (nn.Linear(width, width) for _ in range(4))
        self.norm_q, self.norm_k = RmsNorm(width, EPSILON), RmsNorm(width, EPSILON)

    def forward(self, x: Tensor, source: Tensor, turns: Tensor | None = None) -> Tensor:
        """`x` attends to `source`. With `turns`, `x` must be the last frames of `source`."""
        query, key, value = (
            part.unflatten(-1, (self.heads, -1))
            for part in (self.norm_q(self.q(x)), self.norm_k(self.k(source)), self.v(source))
        )
        if turns is not None:
            query, key = _rotate(query, turns[-x.shape[1] :]), _rotate(key, turns)
        query, key, value = (part.flatten(1, 2).transpose(1, 2) for part in (query, key, value))
        attended = _attend(query, key, value)  # [B, heads, F * N, size]
        return self.o(attended.transpose(1, 2).reshape(x.shape))


class Block(nn.Module):
    def __init__(self, width: int, heads: int, ffn: int) -> None:
        super().__init__()
        self.self_attn, self.cross_attn = Attention(width, heads), Attention(width, heads)
        self.norm3 = nn.LayerNorm(width, EPSILON)
        self.ffn = mlp(width, ffn, width, nn.GELU("tanh"))
        self.modulation = nn.Parameter(torch.randn(1, 6, width) / width**0.5)

    def forward(
        self, x: Tensor, context: Tensor, modulation: Tensor, turns: Tensor, first: int = 0
    ) -> Tensor:
        """`context` is [B, 1, 13, width] and `modulation` [B, F, 6, width].

        Frames before `first` are attended to, but are not updated or returned.
        """
        controls = (modulation + self.modulation)[:, :, :, None]  # [B, F, 6, 1, width]
        source = modulate(x, controls[:, :, 0], controls[:, :, 1])
        gate, ffn_shift, ffn_scale, ffn_gate = controls[:, first:, 2:].unbind(2)
        x = torch.addcmul(x[:, first:], gate, self.self_attn(source[:, first:], source, turns))
        x = x + self.cross_attn(self.norm3(x), context)
        return torch.addcmul(x, ffn_gate, self.ffn(modulate(x, ffn_shift, ffn_scale)))
