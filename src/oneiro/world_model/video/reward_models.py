"""The interface of a reward model, and the built-in one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oneiro.backend.device import mixed_precision
from oneiro.backend.inputs import TEXT_FEATURES, text_features
from oneiro.world_model.video.config import FRAMES_PER_LATENT, WorldConfig


class RewardModel(nn.Module):
    """Gives each new frame a logit of success. A subclass is built from the `WorldConfig`.

    `forward` takes [B, C, 1 + k, V * h, w] latents and what `tasks` gave, and returns [B, 4k]
    logits: one for each frame after the first latent. A fit trains those of its parameters that
    require gradients.
    """

    @dataclass(frozen=True)
    class Settings:
        """What `head.options` may set. The values are in `config.head.settings`."""

    reads_frames = False
    """It takes the first camera's [B, T, H, W, 3] frames in [-1, 1] in place of latents. Such a
    model is pretrained and stays in fp32. A fit replaces it with one that reads latents."""
    reads_instructions = True

    @classmethod
    def require_instructions(cls, config: WorldConfig, given: Sequence[str], source: str) -> None:
        """Refuses the instructions of `source` that it cannot score."""

    def tasks(self, instructions: Sequence[str], device: torch.device) -> Tensor:
        """[B, TEXT_FEATURES], as a fit gives them. Only one that reads frames may differ."""
        return text_features(instructions, device).to(next(self.parameters()).dtype)

    @property
    def output_layer(self) -> nn.Linear:
        """The layer that gives the logits, which calibration scales and shifts."""
        raise NotImplementedError

    def loss(self, latents: Tensor, text: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
        """For [B, C, 2, V * h, w] latents, with the [B, 4] labels and weights of their frames."""
        with mixed_precision(latents.device):
            logits = self(latents, text)
        return F.binary_cross_entropy_with_logits(logits.float(), labels, weights)


class ConvRewardModel(RewardModel):
    """Sees the instruction, and the latent before: success may need things to have settled."""

    def __init__(self, config: WorldConfig) -> None:
        super().__init__()
        width, channels = config.head.width, config.latent_shape[0]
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

    def forward(self, latents: Tensor, text: Tensor) -> Tensor:
        pairs = torch.cat([latents[:, :, :-1], latents[:, :, 1:]], dim=1).transpose(1, 2)
        features = self.stem(pairs.flatten(0, 1)).unflatten(0, pairs.shape[:2])
        features = self.body((features + self.text(text)[:, None, :, None, None]).flatten(0, 1))
        pooled = torch.cat([features.amax(dim=(2, 3)), features.mean(dim=(2, 3))], dim=1)
        return self.logits(pooled).view(len(latents), -1)

    @property
    def output_layer(self) -> nn.Linear:
        return cast(nn.Linear, self.logits[-1])
