"""Linear layers for inference, in their own precision or in fp8."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oneiro.backend.fused import to_fp8
from oneiro.core.errors import OneiroError
from oneiro.world_model.video.config import DynamicsConfig

FP8_CAPABILITY, FP8_MULTIPLE = (8, 9), 16


def require_fp8(config: DynamicsConfig, device: torch.device) -> None:
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < FP8_CAPABILITY:
        raise OneiroError(
            "--fp8 needs a GPU with fp8 units, such as an H100 or an RTX 4090. Leave it out."
        )
    if config.width % FP8_MULTIPLE or config.ffn % FP8_MULTIPLE:
        raise OneiroError(
            f"--fp8 needs dynamics whose width and ffn are multiples of {FP8_MULTIPLE}, not "
            f"{config.width} and {config.ffn}. Leave it out."
        )


class Product:
    """Layers that read the same input, as one matrix product with their outputs side by side."""

    def __init__(self, *layers: nn.Linear, fp8: bool = False) -> None:
        self._weight = _joined([layer.weight for layer in layers])
        self._bias = _joined([layer.bias for layer in layers])
        self._fp8 = to_fp8(self._weight) if fp8 else None

    def __call__(self, x: Tensor) -> Tensor:
        if self._fp8 is None:
            return F.linear(x, self._weight, self._bias)
        return self._scaled(*to_fp8(x.flatten(0, -2).contiguous())).unflatten(0, x.shape[:-1])

    def then_gelu(self, x: Tensor, second: Product) -> Tensor:
        """`second` of the tanh GELU of this product."""
        rows = x.flatten(0, -2)
        if self._fp8 is not None:
            out = second._scaled(*to_fp8(self(rows), gelu=True))
        elif x.is_cuda:  # cuBLAS applies it as it writes. On a CPU this would be the erf GELU.
            out = second(torch._addmm_activation(self._bias, rows, self._weight.T, use_gelu=True))
        else:
            out = second(F.gelu(self(rows), approximate="tanh"))
        return out.unflatten(0, x.shape[:-1])

    def _scaled(self, values: Tensor, scales: Tensor) -> Tensor:
        assert self._fp8 is not None
        weight, weight_scales = self._fp8
        return torch._scaled_mm(
            values, weight.T, scales, weight_scales.T, self._bias,
            out_dtype=self._bias.dtype, use_fast_accum=True,
        )  # fmt: skip


def _joined(parameters: list[Tensor]) -> Tensor:
    """The parameters become views of the result, so that joining them costs no memory."""
    if len(parameters) == 1:
        return parameters[0].detach()
    whole = torch.cat([parameter.detach() for parameter in parameters])
    for parameter, part in zip(parameters, whole.chunk(len(parameters)), strict=True):
        parameter.data = part
    return whole
