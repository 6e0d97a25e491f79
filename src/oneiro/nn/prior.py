"""A behaviour prior: what a robot's demonstrator would do in a latent state."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from oneiro.nn.ensemble import Ensemble

MEMBERS, HIDDEN = 3, 128


class BehaviourPrior(nn.Module):
    """It reads only waypoints, grippers and the task. It would learn the pictures by heart."""

    steered: Tensor
    """[D] 1 for the numbers that it can predict: targets whose poses are measured and move."""

    def __init__(self, inputs: int, actions: int) -> None:
        super().__init__()
        self.network = Ensemble(MEMBERS, inputs, HIDDEN, actions)
        self.register_buffer("steered", torch.ones(actions))

    def forward(self, inputs: Tensor) -> Tensor:
        """[..., inputs] to [..., D], the next chunk's mean motion."""
        rows = inputs.reshape(1, -1, inputs.shape[-1]).expand(MEMBERS, -1, -1)
        motions: Tensor = torch.mean(self.network(rows, frozen=True), dim=0)
        return motions.view(*inputs.shape[:-1], -1)
