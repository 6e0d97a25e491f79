"""Fusing a small elementwise function, and its gradient, with `torch.compile`."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor

from oneiro.backend.fused import has_kernels

# Such small kernels gain nothing from autotuning, nor from a pool of compiler processes.
OPTIONS: dict[str, Any] = {"triton.autotune_pointwise": False, "compile_threads": 1}


def compiled_on_gpu(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For a pure function of [N, ...] tensors. Another N compiles nothing."""

    @wraps(function)
    def run(*tensors: Tensor) -> Tensor:
        if not has_kernels(tensors[0].device):
            return function(*tensors)
        for tensor in tensors:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return _compiled(function)(*tensors)

    return run


@cache
def _compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Made on first use, since importing the compiler takes seconds."""
    return torch.compile(function, options=OPTIONS)
