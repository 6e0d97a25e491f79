"""The precision in which layers are run."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from oneiro.backend.device import mixed_precision

EPSILON = 1e-6


def computing(weight: Tensor) -> AbstractContextManager[Any]:
    """Weights in bf16 need no autocast, which would only move their norms to fp32."""
    return mixed_precision(weight.device) if weight.dtype == torch.float32 else nullcontext()
