"""Adds a reward model: an MLP on the newest latent, trained with label smoothing.

Run this file in place of `oneiro`, or import it before you call Oneiro from Python:

    python reward_model.py fit world episodes --out world --head.kind mlp --head.options hidden 64
"""

import math
import sys
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from oneiro.backend.inputs import TEXT_FEATURES
from oneiro.cli.main import main
from oneiro.core.errors import require_positive, require_range
from oneiro.world_model.video.config import FRAMES_PER_LATENT, WorldConfig
from oneiro.world_model.video.registry import REWARD_MODELS
from oneiro.world_model.video.reward_models import RewardModel


class MlpRewardModel(RewardModel):
    @dataclass(frozen=True)
    class Settings:
        hidden: int = 128
        smoothing: float = 0.05
        """How far each label is moved towards the other."""

        def __post_init__(self) -> None:
            require_positive(self, "hidden")
            require_range(self, "smoothing", low=0, high=0.5)

    def __init__(self, config: WorldConfig) -> None:
        super().__init__()
        self.settings = config.head.settings
        self.hidden = nn.Linear(
            math.prod(config.latent_shape) + TEXT_FEATURES, self.settings.hidden
        )
        self.logits = nn.Linear(self.settings.hidden, FRAMES_PER_LATENT)

    @property
    def output_layer(self) -> nn.Linear:
        return self.logits

    def forward(self, latents: Tensor, text: Tensor) -> Tensor:
        new = latents[:, :, 1:].transpose(1, 2).flatten(2)  # [B, k, C * h * w]
        features = torch.cat([new, text[:, None].expand(-1, new.shape[1], -1)], dim=2)
        return self.logits(self.hidden(features).relu()).flatten(1)

    def loss(self, latents: Tensor, text: Tensor, labels: Tensor, weights: Tensor | None) -> Tensor:
        smoothed = labels + self.settings.smoothing * (1 - 2 * labels)
        return super().loss(latents, text, smoothed, weights)


REWARD_MODELS["mlp"] = MlpRewardModel

if __name__ == "__main__":
    sys.exit(main())
