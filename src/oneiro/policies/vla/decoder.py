"""The language models' layers: Llama's, Gemma's, and those of pi0.5's action expert."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oneiro.nn.attention import attend
from oneiro.nn.layers import EPSILON
from oneiro.policies.vla.shapes import Shapes

DECODER_NAMES = {
    "self_attn.": "",
    "mlp.": "",
    "_proj.": ".",
    "input_layernorm": "norm1",
    "post_attention_layernorm": "norm2",
}

Rotation = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class DecoderSize:
    width: int
    layers: int
    heads: int
    key_heads: int
    head_size: int
    ffn: int

    @property
    def weights(self) -> int:
        attention = 2 * (self.heads + self.key_heads) * self.head_size
        return self.layers * self.width * (attention + 3 * self.ffn)

    @property
    def kept_numbers(self) -> int:
        """What a backward pass needs of one token."""
        return self.layers * (5 * self.width + 4 * self.heads * self.head_size + 4 * self.ffn)

    def shapes(self) -> Shapes:
        """One layer's matrices, under transformers' names."""
        queries, keys = self.heads * self.head_size, self.key_heads * self.head_size
        return {
            "self_attn.q_proj.weight": (queries, self.width),
            "self_attn.k_proj.weight": (keys, self.width),
            "self_attn.v_proj.weight": (keys, self.width),
            "self_attn.o_proj.weight": (self.width, queries),
            "mlp.gate_proj.weight": (self.ffn, self.width),
            "mlp.up_proj.weight": (self.ffn, self.width),
            "mlp.down_proj.weight": (self.width, self.ffn),
        }


def our_name(name: str) -> str:
    """Our name for a decoder's tensor, from the one that transformers gives it."""
    for theirs, ours in DECODER_NAMES.items():
        name = name.replace(theirs, ours)
    return name


def rotation(positions: Tensor, head_size: int) -> Rotation:
    """From [B, S] positions, the cosines and signed sines that `DecoderLayer` takes."""
    shares = torch.arange(0, head_size, 2, dtype=torch.float64, device=positions.device) / head_size
    angles = (positions[..., None] * torch.exp(-math.log(10000) * shares).float())[:, :, None]
    return angles.cos().repeat(1, 1, 1, 2), torch.cat([-angles.sin(), angles.sin()], dim=3)


def _rotate(x: Tensor, turn: Rotation) -> Tensor:
    cos, sin = (part.to(x.dtype) for part in turn)
    return torch.addcmul(x * cos, x.roll(x.shape[3] // 2, dims=3), sin)


class RmsNorm(nn.Module):
    """Gemma stores its weight less 1."""

    def __init__(self, width: int, offset: float = 0.0, epsilon: float = EPSILON) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((width,), 1 - offset))
        self._offset, self._epsilon = offset, epsilon

    def forward(self, x: Tensor, condition: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        weight = self.weight + self._offset if self._offset else self.weight
        return F.rms_norm(x.to(weight.dtype), x.shape[-1:], weight, self._epsilon).to(x.dtype), None


class AdaptiveNorm(nn.Module):
    """Also gives the gate of the branch that it feeds."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.dense = nn.Linear(width, 3 * width)

    def forward(self, x: Tensor, condition: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(x.device.type, enabled=False):
            scale, shift, gate = self.dense(condition)[:, None].chunk(3, dim=2)
            return torch.addcmul(shift, F.rms_norm(x, x.shape[-1:], eps=EPSILON), 1 + scale), gate


class DecoderLayer(nn.Module):
    def __init__(
        self,
        size: DecoderSize,
        norm: Callable[[int], nn.Module],
        activation: Callable[[Tensor], Tensor],
    ) -> None:
        super().__init__()
        self._head_size, self._activation = size.head_size, activation
        self.norm1, self.norm2 = norm(size.width), norm(size.width)
        self.q, self.k, self.v, self.o, self.gate, self.up, self.down = (
            nn.Linear(inputs, outputs, bias=False) for outputs, inputs in size.shapes().values()
        )

    def keys_and_values(self, normed: Tensor, turn: Rotation) -> tuple[Tensor, Tensor]:
        """Each [B, S, key heads, head size]."""
        return _rotate(self._heads(self.k(normed)), turn), self._heads(self.v(normed))

    def forward(
        self,
        x: Tensor,
        turn: Rotation,
        mask: Tensor,
        earlier: Tensor | None = None,
        condition: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The new `x`, and its keys and values. `earlier` ones are [2, B, T, ...]."""
        normed, gate = self.norm1(x, condition)
        own = self.keys_and_values(normed, turn)
        seen = own if earlier is None else [torch.cat(p, 1) for p in zip(earlier, own, strict=True)]
        query = _rotate(self._heads(self.q(normed)), turn)
        x = _add(x, self.o(attend(query, seen[0], seen[1], mask)), gate)
        normed, gate = self.norm2(x, condition)
        return _add(x, self.down(self._activation(self.gate(normed)) * self.up(normed)), gate), *own

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (-1, self._head_size))


def _add(x: Tensor, branch: Tensor, gate: Tensor | None) -> Tensor:
    return x + branch if gate is None else x + gate * branch
