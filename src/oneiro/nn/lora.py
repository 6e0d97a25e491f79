"""LoRA: low-rank adapters, for policies and world models that are too large to train whole."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Lets `adapted` share a learning rate with small models, whose weights bear larger steps.
SCALE = 0.25


class LoraLinear(nn.Module):
    """A linear layer plus `scale * up @ down`. `down` is [rank, inputs], and `up` begins at 0."""

    def __init__(self, layer: nn.Linear, down: Tensor, scale: float = 1.0) -> None:
        super().__init__()
        self.layer, self.scale, self.down = layer, scale, nn.Parameter(down)
        self.up = nn.Parameter(down.new_zeros(layer.out_features, len(down)))

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        result = self.layer(rows)
        narrow = F.linear(rows.to(result.dtype), self.down.to(result.dtype))
        # In place, since one more pass over the result would cost more than this product.
        result.addmm_(narrow, self.up.to(result.dtype).T, alpha=self.scale)
        return result.unflatten(0, x.shape[:-1])

    @torch.no_grad()
    def merged(self) -> nn.Linear:
        weight = self.layer.weight
        weight.copy_(torch.addmm(weight.float(), self.up, self.down, alpha=self.scale))
        return self.layer


@contextmanager
def adapted(model: nn.Module, inside: nn.Module, rank: int) -> Iterator[None]:
    """Within it, `model` learns only adapters on the linear layers `inside`. Then they merge."""
    places = [
        (parent, name, LoraLinear(layer, _random_down(layer, rank), SCALE))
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


def _random_down(layer: nn.Linear, rank: int) -> Tensor:
    return torch.randn(rank, layer.in_features, device=layer.weight.device) / layer.in_features**0.5
