"""Low-rank adapters, for models too large to train whole."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Lets the adapters share a learning rate with small models, whose weights bear larger steps.
SCALE = 0.25


class _Adapted(nn.Module):
    def __init__(self, layer: nn.Linear, rank: int) -> None:
        super().__init__()
        self.layer, device = layer, layer.weight.device
        down = torch.randn(rank, layer.in_features, device=device) / layer.in_features**0.5
        self.down = nn.Parameter(down)
        self.up = nn.Parameter(torch.zeros(layer.out_features, rank, device=device))

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        result = self.layer(rows)
        narrow = F.linear(rows.to(result.dtype), self.down.to(result.dtype))
        # In place, since one more pass over the result would cost more than this product.
        result.addmm_(narrow, self.up.to(result.dtype).T, alpha=SCALE)
        return result.unflatten(0, x.shape[:-1])

    @torch.no_grad()
    def merged(self) -> nn.Linear:
        weight = self.layer.weight
        weight.copy_(torch.addmm(weight.float(), self.up, self.down, alpha=SCALE))
        return self.layer


@contextmanager
def adapted(model: nn.Module, inside: nn.Module, rank: int) -> Iterator[None]:
    """Meanwhile, all that `model` learns is a change of low rank to each linear layer `inside`."""
    places = [
        (parent, name, _Adapted(layer, rank))
        for parent in inside.modules()
        for name, layer in parent.named_children()
        if isinstance(layer, nn.Linear)
    ]
    model.requires_grad_(False)
    for parent, name, adapter in places:
        setattr(parent, name, adapter)
    try:
        yield
    finally:
        for parent, name, adapter in places:
            setattr(parent, name, adapter.merged())
        model.requires_grad_(True)
