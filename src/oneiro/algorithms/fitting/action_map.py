"""Fitting a map from another robot's actions to those that a world model knows.

New action layers must learn what every action does from the new episodes alone. A linear map
from the new actions to the old has a few dozen weights, and keeps what the old layers know.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oneiro.algorithms.fitting.settings import Stage
from oneiro.world_model.video.dit import DiT

# Those that see the actions themselves: one action each, and a latent's four.
FIRST_WEIGHTS = ("action_mlp1.0.weight", "action_mlp2.0.weight")
MOST_STEPS, SHARE_OF_STEPS, LEARNING_RATE = 200, 0.1, 0.05


def map_stage(dynamics_fit: Stage) -> Stage:
    steps = min(MOST_STEPS, max(1, round(SHARE_OF_STEPS * dynamics_fit.steps)))
    return Stage(steps, dynamics_fit.batch, LEARNING_RATE)


class _Mapped(nn.Module):
    def __init__(self, layer: nn.Linear, old_weight: Tensor, mapping: nn.Linear) -> None:
        super().__init__()
        self.layer, self.mapping = layer, mapping
        old_weight = old_weight.to(layer.weight.device, torch.float32)
        self._old = old_weight.unflatten(1, (-1, mapping.out_features))  # [width, actions, old]

    def _folded(self) -> tuple[Tensor, Tensor]:
        with torch.autocast(self._old.device.type, enabled=False):
            weight = (self._old @ self.mapping.weight).flatten(1)
            return weight, self.layer.bias + (self._old @ self.mapping.bias).sum(dim=1)

    def forward(self, actions: Tensor) -> Tensor:
        weight, bias = self._folded()
        return F.linear(actions, weight.to(actions.dtype), bias.to(actions.dtype))

    @torch.no_grad()
    def merged(self) -> nn.Linear:
        weight, bias = self._folded()
        self.layer.weight.copy_(weight)
        self.layer.bias.copy_(bias)
        return self.layer


@contextmanager
def mapped_actions(dynamics: DiT, old_weights: tuple[Tensor, ...]) -> Iterator[nn.Linear]:
    """Meanwhile only the map learns. It is then folded into the layers of `FIRST_WEIGHTS`."""
    parents = cast(list[nn.Sequential], [dynamics.action_mlp1, dynamics.action_mlp2])
    layers = cast(list[nn.Linear], [parent[0] for parent in parents])
    mapping = nn.Linear(layers[0].in_features, old_weights[0].shape[1])
    for weight in mapping.to(layers[0].weight.device).parameters():
        nn.init.zeros_(weight)
    dynamics.requires_grad_(False)
    stand_ins = [_Mapped(*pair, mapping) for pair in zip(layers, old_weights, strict=True)]
    for parent, stand_in in zip(parents, stand_ins, strict=True):
        parent[0] = stand_in
    try:
        yield mapping
    finally:
        for parent, stand_in in zip(parents, stand_ins, strict=True):
            parent[0] = stand_in.merged()
        dynamics.requires_grad_(True)
