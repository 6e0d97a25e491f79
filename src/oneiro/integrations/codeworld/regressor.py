"""CodeWorld-Safe's state regressor, which reads a frame of both cameras, with its tensor names."""

from __future__ import annotations

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oneiro.backend.inputs import from_pixels
from oneiro.world_model.video.config import WorldConfig

WIDTHS = (3, 32, 64, 128, 256, 256)


def _halving(inputs: int, outputs: int) -> nn.Sequential:
    convolutions = nn.Conv2d(inputs, outputs, 3, 2, 1), nn.Conv2d(outputs, outputs, 3, 1, 1)
    return nn.Sequential(
        *(part for layer in convolutions for part in (layer, nn.BatchNorm2d(outputs), nn.GELU()))
    )


class StateRegressor(nn.Module):
    mu: Tensor
    sd: Tensor

    def __init__(self, config: WorldConfig) -> None:
        super().__init__()
        width, size = WIDTHS[-1], len(config.spec.state)
        self.f = nn.Sequential(*(_halving(*pair) for pair in pairwise(WIDTHS)))
        self.h = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, size))
        self.register_buffer("mu", torch.zeros(size))
        self.register_buffer("sd", torch.ones(size))

    def forward(self, frames: Tensor) -> Tensor:
        """[B, V, H, W, 3] uint8 to [B, S]. It sees the views stacked, at half their size."""
        levels = F.avg_pool2d(frames.flatten(1, 2).permute(0, 3, 1, 2).float(), 2).round()
        return self.h(self.f(from_pixels(levels)).mean(dim=(2, 3))) * self.sd + self.mu
