"""Where each hue lies in a picture.

A marker of three pixels is lost in a patch token, but has a hue of its own and an exact centroid.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SIDE = 128
# Red's and green's shares of a pixel are each cut into this many steps.
STEPS = 8
HUES = STEPS**2
COLOUR_FEATURES = 3 * HUES
# Added to each channel, so that noise does not decide the hue of a dark pixel.
DARK = 8
AREA_WEIGHT = 0.3


def colour_moments(images: Tensor) -> Tensor:
    """[N, H, W, 3] uint8 to [N, COLOUR_FEATURES]: each hue's row and column, and its pixels."""
    pixels = F.adaptive_avg_pool2d(images.permute(0, 3, 1, 2).float(), SIDE) + DARK
    steps = (STEPS * pixels[:, :2] / pixels.sum(dim=1, keepdim=True)).long()
    hues = STEPS * steps[:, 0] + steps[:, 1]  # [N, SIDE, SIDE]
    ones = pixels.new_ones(()).expand(hues.shape)
    # Whole numbers add up exactly in any order, so a GPU's result repeats.
    lines = [
        pixels.new_zeros(len(hues), HUES, SIDE).scatter_add_(1, across, ones)
        for across in (hues.mT.contiguous(), hues)
    ]
    area, places = lines[0].sum(dim=2), torch.linspace(-1, 1, SIDE, device=images.device)
    centroids = [(counts * places).sum(dim=2) / area.clamp(min=1) for counts in lines]
    return torch.stack([*centroids, area], dim=2).flatten(1)


class ColourOffsets(nn.Module):
    """How far each hue is from its usual place. One that is hidden counts as being there."""

    centroid: Tensor
    area: Tensor

    def __init__(self, views: int) -> None:
        super().__init__()
        self.register_buffer("centroid", torch.zeros(views, HUES, 2))
        self.register_buffer("area", torch.zeros(views, HUES, 1))

    def forward(self, moments: Tensor) -> Tensor:
        """[N, V, COLOUR_FEATURES] to the same shape."""
        centroid, area = _split(moments)
        offset = (centroid - self.centroid) * area / (area + 1)
        return torch.cat([offset, AREA_WEIGHT * area / (area + self.area + 1)], dim=3).flatten(2)

    def fit(self, moments: Tensor) -> None:
        centroid, area = _split(moments)
        self.centroid.copy_((centroid * area).sum(dim=0) / area.sum(dim=0).clamp(min=1))
        self.area.copy_(area.mean(dim=0))


def _split(moments: Tensor) -> tuple[Tensor, Tensor]:
    table = moments.float().unflatten(2, (HUES, 3))
    return table[..., :2], table[..., 2:]
