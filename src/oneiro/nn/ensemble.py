"""Several small MLPs that are run as one batched matrix product."""

from __future__ import annotations

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

HIDDEN_LAYERS = 2


class Ensemble(nn.Module):
    """Each member has its own weights and its own batch. All outputs begin at zero."""

    def __init__(self, members: int, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        widths = list(pairwise([inputs, *[hidden] * HIDDEN_LAYERS, outputs]))
        self.weights = nn.ParameterList(torch.randn(members, a, b) / a**0.5 for a, b in widths)
        self.biases = nn.ParameterList(torch.zeros(members, 1, b) for _, b in widths)
        nn.init.zeros_(self.weights[-1])

    def forward(self, x: Tensor, frozen: bool = False) -> Tensor:
        """[M, B, inputs] to [M, B, outputs]. If `frozen`, gradients reach only `x`."""
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            if frozen:
                weight, bias = weight.detach(), bias.detach()
            x = torch.baddbmm(bias, x, weight)
            if layer < HIDDEN_LAYERS:
                x = F.silu(F.layer_norm(x, x.shape[-1:]))
        return x.float()
