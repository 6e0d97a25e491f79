"""How layers are run: in which precision, and trading time for memory."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from oneiro.backend.device import mixed_precision

EPSILON = 1e-6


def computing(weight: Tensor) -> AbstractContextManager[Any]:
    """Weights in bf16 need no autocast, which would only move their norms to fp32."""
    return mixed_precision(weight.device) if weight.dtype == torch.float32 else nullcontext()


class Layers(nn.ModuleList):
    recompute = False
    """Keep only each layer's input for the backward pass, and work the rest out again."""

    def run(self, layer: nn.Module, *inputs: Any) -> Any:
        if self.recompute and torch.is_grad_enabled():
            return checkpoint(layer, *inputs, use_reentrant=False, preserve_rng_state=False)
        return layer(*inputs)
