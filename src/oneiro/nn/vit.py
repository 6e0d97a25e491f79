"""The vision towers: DINOv2 and SigLIP."""

from __future__ import annotations

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oneiro.backend.recompute import Layers
from oneiro.core.errors import OneiroError
from oneiro.nn.attention import attend
from oneiro.nn.layers import EPSILON
from oneiro.nn.sizes import VitSize

RELEASED_WIDTHS, RELEASED_HEADS, FEWEST_HEADS = (1024, 1152), 16, 2


def vision_heads(widths: list[int], given: int | None, folder: Path) -> tuple[int, list[str]]:
    """No shape shows them. So away from the released widths, a guess comes with a warning."""
    known = all(width in RELEASED_WIDTHS for width in widths)
    heads = given or (RELEASED_HEADS if known else FEWEST_HEADS)
    if any(width % heads for width in widths):
        raise OneiroError(
            f"{folder} has vision towers of width {widths}, which {heads} heads do not divide. "
            "Give --vla.vision-heads."
        )
    guess = (
        f"{folder} is taken to have {heads} heads in its vision towers. Give --vla.vision-heads."
    )
    return heads, [] if given or known else [guess]


class _Block(nn.Module):
    def __init__(self, size: VitSize, gelu: str) -> None:
        super().__init__()
        width, self._heads, self._gelu = size.width, size.heads, gelu
        self.norm1, self.norm2 = nn.LayerNorm(width, EPSILON), nn.LayerNorm(width, EPSILON)
        self.q, self.k, self.v, self.o = (nn.Linear(width, width) for _ in range(4))
        self.fc1, self.fc2 = nn.Linear(width, size.mlp), nn.Linear(size.mlp, width)
        self.scale1, self.scale2 = (
            None if size.registers is None else nn.Parameter(torch.ones(width)) for _ in range(2)
        )

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm1(x)
        parts = (
            layer(normed).unflatten(2, (self._heads, -1)) for layer in (self.q, self.k, self.v)
        )
        x = add_scaled(x, self.o(attend(*parts)), self.scale1)
        hidden = F.gelu(self.fc1(self.norm2(x)), approximate=self._gelu)
        return add_scaled(x, self.fc2(hidden), self.scale2)


def add_scaled(x: Tensor, branch: Tensor, scale: Tensor | None) -> Tensor:
    return x + branch if scale is None else torch.addcmul(x, branch, scale)


class Vit(nn.Module):
    def __init__(self, size: VitSize, gelu: str) -> None:
        super().__init__()
        self.size = size
        self.patches = nn.Conv2d(3, size.width, size.patch, size.patch)
        self.positions = nn.Parameter(_smooth_positions(size))
        if size.registers is not None:
            self.class_token = nn.Parameter(torch.randn(1, 1, size.width) * 0.1)
            self.registers = nn.Parameter(torch.randn(1, size.registers, size.width) * 0.1)
        self.blocks = Layers(_Block(size, gelu) for _ in range(size.blocks))

    def forward(self, images: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """[B, 3, side, side] to the [B, patches, width] that the last block gives.

        `dtype` is that of the blocks, where the patches are kept in another.
        """
        x = self.embed(images, dtype)
        for block in self.blocks:
            x = self.blocks.run(block, x)
        return x[:, -(self.size.grid**2) :]

    def embed(self, images: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """The [B, tokens, width] input of the first block, which ends with the patches."""
        size, weight = self.size, self.patches.weight
        cells = images.unflatten(3, (size.grid, -1)).unflatten(2, (size.grid, -1))
        rows = cells.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2).to(weight.dtype)
        x = F.linear(rows, weight.flatten(1), self.patches.bias) + self.positions
        x = x.to(dtype or x.dtype)
        if size.registers is not None:
            extra = torch.cat([self.class_token, self.registers], dim=1)
            x = torch.cat([extra.expand(len(x), -1, -1), x], dim=1)
        return x


def _smooth_positions(size: VitSize) -> Tensor:
    """[patches, width] random waves. From plain noise, a new tower learns places slowly."""
    # Once transformers has loaded a model, linspace may no longer follow the default device.
    side = torch.linspace(-1, 1, size.grid, device=torch.get_default_device())
    places = torch.cartesian_prod(side, side).view(-1, 2)
    return 0.5 * torch.sin(places @ (2 * torch.randn(2, size.width)) + 6 * torch.rand(size.width))
