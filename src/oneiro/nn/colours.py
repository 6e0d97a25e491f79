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
# Broad hues: how sharply one's weight falls around the colour wheel, and the distances from grey
# between which it rises from nothing to its full weight.
SHARPNESS, PALE, VIVID, BROAD_WEIGHT = 8.0, 0.12, 0.32, 0.05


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


def broad_hues() -> Tensor:
    """[HUES, HUES] each narrow hue's weight in overlapping ones around the colour wheel.

    Video compression and a change of light move pixels between narrow hues, and the centroid of a
    rare one then jumps. They hardly move a pixel around the wheel.
    """
    shares = (torch.arange(STEPS) + 0.5) / STEPS - 1 / 3
    red, green = torch.cartesian_prod(shares, shares).T
    blue = -red - green
    angle = torch.atan2(3**0.5 * (green - blue), 2 * red - green - blue)
    nearness = torch.cos(angle[:, None] - 2 * torch.pi * torch.arange(HUES) / HUES) - 1
    vividness = (torch.stack([red, green, blue]).norm(dim=0) - PALE) / (VIVID - PALE)
    return BROAD_WEIGHT * torch.exp(SHARPNESS * nearness) * vividness.clamp(0, 1)[:, None] ** 2


class ColourOffsets(nn.Module):
    """How far each hue is from its usual place. One that is hidden counts as being there."""

    centroid: Tensor
    area: Tensor
    mixing: Tensor | None

    def __init__(self, views: int, broad: bool) -> None:
        super().__init__()
        self.register_buffer("mixing", broad_hues() if broad else None)
        self.register_buffer("centroid", torch.zeros(views, HUES, 2))
        self.register_buffer("area", torch.zeros(views, HUES, 1))

    def forward(self, moments: Tensor) -> Tensor:
        """[N, V, COLOUR_FEATURES] to the same shape."""
        centroid, area = self._split(moments)
        offset = (centroid - self.centroid) * area / (area + 1)
        return torch.cat([offset, AREA_WEIGHT * area / (area + self.area + 1)], dim=3).flatten(2)

    def fit(self, moments: Tensor) -> None:
        centroid, area = self._split(moments)
        self.centroid.copy_((centroid * area).sum(dim=0) / area.sum(dim=0).clamp(min=1))
        self.area.copy_(area.mean(dim=0))

    def _split(self, moments: Tensor) -> tuple[Tensor, Tensor]:
        centroid, area = moments.float().unflatten(2, (HUES, 3)).split([2, 1], dim=3)
        if self.mixing is None:
            return centroid, area
        total = self.mixing.T @ area
        return self.mixing.T @ (centroid * area) / total.clamp(min=1e-4), total
