"""Reading success from latents."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from oneiro.backend.inputs import TEXT_FEATURES, text_features
from oneiro.world.config import FRAMES_PER_LATENT, HeadConfig


class SuccessHead(nn.Module):
    """Sees the instruction, and the latent before: success may need things to have settled."""

    def __init__(self, config: HeadConfig, channels: int) -> None:
        super().__init__()
        width = config.width
        self.stem = nn.Conv2d(2 * channels, width, 3, padding=1)
        self.text = nn.Linear(TEXT_FEATURES, width)
        self.body = nn.Sequential(
            nn.SiLU(),
            nn.Conv2d(width, width, 3, padding=1),
            nn.SiLU(),
            nn.Conv2d(width, width, 3, stride=2, padding=1),
            nn.SiLU(),
        )
        self.logits = nn.Sequential(
            nn.Linear(2 * width, 2 * width), nn.SiLU(), nn.Linear(2 * width, FRAMES_PER_LATENT)
        )

    def tasks(self, instructions: Sequence[str], device: torch.device) -> Tensor:
        return text_features(instructions, device).to(self.text.weight.dtype)

    def forward(self, latents: Tensor, text: Tensor) -> Tensor:
        """[B, C, 1 + k, h, w] to [B, 4k] logits, one for each frame after the first latent."""
        pairs = torch.cat([latents[:, :, :-1], latents[:, :, 1:]], dim=1).transpose(1, 2)
        features = self.stem(pairs.flatten(0, 1)).unflatten(0, pairs.shape[:2])
        features = self.body((features + self.text(text)[:, None, :, None, None]).flatten(0, 1))
        pooled = torch.cat([features.amax(dim=(2, 3)), features.mean(dim=(2, 3))], dim=1)
        return self.logits(pooled).view(len(latents), -1)

    @torch.no_grad()
    def rescale(self, slope: float, offset: float) -> None:
        """From now on a logit is `slope` times what it was, plus `offset`."""
        last = cast(nn.Linear, self.logits[-1])
        last.weight.mul_(slope)
        last.bias.mul_(slope).add_(offset)
