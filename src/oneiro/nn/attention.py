"""Attention in which every unmasked token sees every other."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from oneiro.backend.device import ATTENTION_KERNELS


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    """[B, S, heads, d] queries on [B, T, key heads, d] under a [B, T] mask, to [B, S, width]."""
    if query.is_cpu and query.dtype == torch.bfloat16 and not torch.backends.mkl.is_available():
        # Without MKL, as on ARM or in conda's generic build, the bf16 kernel is many times slower.
        with torch.autocast("cpu", enabled=False):
            return attend(query.float(), key.float(), value.float(), mask).bfloat16()
    tokens, groups = query.shape[1], key.shape[2]
    # Heads that share a key head are just more queries of it.
    folded = query.unflatten(2, (groups, -1)).transpose(1, 2).flatten(2, 3)
    with sdpa_kernel(ATTENTION_KERNELS):
        attended = F.scaled_dot_product_attention(
            folded,
            key.transpose(1, 2),
            value.transpose(1, 2),
            None if mask is None else mask[:, None, None],
        )
    return attended.unflatten(2, (tokens, -1)).transpose(1, 2).flatten(2)
