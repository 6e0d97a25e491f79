"""`LoraLinear`'s mathematics for frozen layers, with fewer kernels and less memory traffic.

Shapes: N tokens, L layers that read the same input, R the adapters' rank.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Product(NamedTuple):
    """Adapted layers that read the same input. The factors are in the layers' dtype."""

    layers: list[nn.Linear]
    down: Tensor  # [L * R, inputs]
    ups: tuple[Tensor, ...]  # Each [outputs, R]

    def __call__(self, make: Callable[..., Tensor], *sources: Tensor) -> tuple[Tensor, ...]:
        """Each layer's output for the [N, inputs] `make(*sources)`.

        The backward pass calls `make` again and keeps only the `sources`, so it should be cheap.
        """
        return _Adapted.apply(self.layers, make, sources, make(*sources), self.down, *self.ups)


def products(blocks: nn.ModuleList, *names: str) -> list[Product]:
    """For each block, its `LoraLinear`s of these names. One kernel casts all blocks' factors."""
    adapters = [getattr(block, name) for block in blocks for name in names]
    layers, size = [adapter.layer for adapter in adapters], len(names)
    dtype, scale = layers[0].weight.dtype, adapters[0].scale
    downs = torch.cat([adapter.down for adapter in adapters]).to(dtype).chunk(len(blocks))
    joined = (scale * torch.cat([adapter.up for adapter in adapters])).to(dtype)
    ups = joined.split([layer.out_features for layer in layers])
    return [
        Product(layers[first : first + size], down, ups[first : first + size])
        for first, down in zip(range(0, len(layers), size), downs, strict=True)
    ]


class _Adapted(torch.autograd.Function):
    """Each large product adds to the adapters' result as it writes, so no sum needs a pass."""

    @staticmethod
    def forward(
        ctx: Any,
        layers: list[nn.Linear],
        make: Callable[..., Tensor],
        sources: Sequence[Tensor],
        x: Tensor,
        down: Tensor,
        *ups: Tensor,
    ) -> tuple[Tensor, ...]:
        narrow = F.linear(x, down)  # [N, L * R]
        ctx.layers, ctx.make = layers, make
        ctx.save_for_backward(narrow, down, *ups, *sources)
        return tuple(
            F.linear(part, up, layer.bias).addmm_(x, layer.weight.T)
            for layer, part, up in zip(layers, narrow.chunk(len(ups), dim=1), ups, strict=True)
        )

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        narrow, down, *rest = ctx.saved_tensors
        ups, sources = rest[: len(grads)], rest[len(grads) :]
        parts = [grad @ up for grad, up in zip(grads, ups, strict=True)]
        narrow_grad = torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
        up_grads = [
            grad.T @ part for grad, part in zip(grads, narrow.chunk(len(ups), dim=1), strict=True)
        ]
        down_grad = narrow_grad.T @ ctx.make(*(source.detach() for source in sources))
        x_grad = narrow_grad @ down
        for grad, layer in zip(grads, ctx.layers, strict=True):
            x_grad.addmm_(grad, layer.weight)
        return None, None, None, x_grad, down_grad, *up_grads
