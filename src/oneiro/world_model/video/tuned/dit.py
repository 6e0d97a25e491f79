"""The DiT with fused norms, and the actions' keys and values worked out once for a chunk."""

from __future__ import annotations

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from oneiro.backend.device import ATTENTION_KERNELS
from oneiro.backend.fused import add_layer_norm, rms_norm_turn
from oneiro.world_model.video.dit import Denoiser, DiT
from oneiro.world_model.video.dit_block import EPSILON, Block
from oneiro.world_model.video.tuned.linear import Product


class _Tokens(NamedTuple):
    """`x + gate * change`. The next norm forms that sum as it reads them."""

    x: Tensor
    change: Tensor | None = None
    gate: Tensor | None = None


class TunedDiT:
    def __init__(self, dit: DiT, fp8: bool = False) -> None:
        self.config, self._dit = dit.config, dit
        self._blocks = [_TunedBlock(block, fp8) for block in dit.layers]

    def given(self, actions: Tensor) -> Denoiser:
        dit, context = self._dit, self._dit.context(actions)
        memories = [block.keys_and_values(context) for block in self._blocks]

        def denoise(latents: Tensor, timestep: Tensor, first: int) -> Tensor:
            x, condition, modulation = dit.embed(latents, timestep, actions)
            tokens, turns = _Tokens(x.contiguous()), dit.turns(x.device).flatten(0, 2)
            with sdpa_kernel(ATTENTION_KERNELS):
                for block, memory in zip(self._blocks, memories, strict=True):
                    skipped = first if block is self._blocks[-1] else 0
                    tokens = block(tokens, memory, modulation, turns, skipped)
            x, change, gate = tokens
            assert change is not None
            assert gate is not None
            return dit.project(x.addcmul_(gate, change), condition[:, first:], latents)

        return denoise


class _TunedBlock:
    def __init__(self, block: Block, fp8: bool) -> None:
        own, cross = block.self_attn, block.cross_attn
        self._block, self._qkv = block, Product(own.q, own.k, own.v, fp8=fp8)
        self._own_out, self._cross_q, self._cross_out, self._widen, self._narrow = (
            Product(layer, fp8=fp8)  # type: ignore[arg-type]
            for layer in (own.o, cross.q, cross.o, block.ffn[0], block.ffn[2])
        )

    def keys_and_values(self, context: Tensor) -> tuple[Tensor, Tensor]:
        cross = self._block.cross_attn
        return rms_norm_turn(cross.k(context), cross.norm_k.weight, None, EPSILON), cross.v(context)

    def __call__(
        self,
        tokens: _Tokens,
        memory: tuple[Tensor, Tensor],
        modulation: Tensor,
        turns: Tensor,
        first: int,
    ) -> _Tokens:
        block, own, x = self._block, self._block.self_attn, tokens.x
        controls = (modulation + block.modulation)[:, :, :, None]  # [B, F, 6, 1, width]
        normed = add_layer_norm(*tokens, controls[:, :, 1], controls[:, :, 0], EPSILON)
        query, key, value = self._qkv(normed.flatten(1, 2)).chunk(3, dim=2)
        query = rms_norm_turn(query, own.norm_q.weight, turns, EPSILON)[:, first * x.shape[2] :]
        key = rms_norm_turn(key, own.norm_k.weight, turns, EPSILON)
        x, controls = x[:, first:].contiguous(), controls[:, first:].contiguous()
        change = self._own_out(self._attend(query, key, value)).view_as(x)

        gate, shift, scale, ffn_gate = controls[:, :, 2:].unbind(2)
        normed = add_layer_norm(x, change, gate, block.norm3.weight, block.norm3.bias, EPSILON)
        query = self._cross_q(normed.flatten(1, 2))
        query = rms_norm_turn(query, block.cross_attn.norm_q.weight, None, EPSILON)
        change = self._cross_out(self._attend(query, *memory)).view_as(x)

        normed = add_layer_norm(x, change, None, scale, shift, EPSILON)
        return _Tokens(x, self._widen.then_gelu(normed, self._narrow), ffn_gate)

    def _attend(self, *parts: Tensor) -> Tensor:
        """Query, key and value are [B, tokens, width]."""
        heads = self._block.self_attn.heads
        query, key, value = (part.unflatten(2, (heads, -1)).transpose(1, 2) for part in parts)
        return F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)
