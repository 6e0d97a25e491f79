"""WoVR's reward models, which read frames. They keep the released tensor names."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oneiro.core.errors import OneiroError
from oneiro.world_model.video.config import WorldConfig
from oneiro.world_model.video.reward_models import RewardModel

FEATURES, TASK_FEATURES, FUSED_FEATURES = 512, 64, 256


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1)
        self.conv3 = nn.Conv2d(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()
        self.bn1, self.bn2 = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))) + self.conv3(x))


def _trunk() -> nn.Sequential:
    """ResNet-18, but with biases, and with no batch norm on its shortcuts."""
    stem = nn.Sequential(
        nn.Conv2d(3, 64, 7, 2, padding=3), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    )
    stages = (
        nn.Sequential(_Block(inputs, outputs), _Block(outputs, outputs))
        for inputs, outputs in ((64, 64), (64, 128), (128, 256), (256, FEATURES))
    )
    return nn.Sequential(stem, *stages, nn.AdaptiveAvgPool2d(1), nn.Flatten())


class FrameClassifier(RewardModel):
    """One answer whatever the instruction."""

    reads_frames, reads_instructions = True, False

    def __init__(self, config: WorldConfig) -> None:
        super().__init__()
        self.net = _trunk().append(nn.Linear(FEATURES, 1))

    def tasks(self, instructions: Sequence[str], device: torch.device) -> Tensor:
        return torch.zeros(len(instructions), dtype=torch.long, device=device)

    def forward(self, pictures: Tensor, tasks: Tensor) -> Tensor:
        """[B, T, H, W, 3] in [-1, 1] to [B, T] logits."""
        return self.net(_images(pictures)).view(pictures.shape[:2])


class TaskClassifier(RewardModel):
    """Knows a fixed list of instructions, each by its position."""

    reads_frames = True

    def __init__(self, config: WorldConfig) -> None:
        super().__init__()
        self._known = config.instructions
        self.visual_encoder = _trunk()
        self.task_embedding = nn.Embedding(len(self._known), TASK_FEATURES)
        self.fusion_layer = nn.Sequential(
            nn.Linear(FEATURES + TASK_FEATURES, FUSED_FEATURES),
            nn.ReLU(),
            nn.Identity(),  # Dropout, in training.
            nn.Linear(FUSED_FEATURES, 1),
        )

    @classmethod
    def require_instructions(cls, config: WorldConfig, given: Sequence[str], source: str) -> None:
        _task_rows(config.instructions, given, source)

    def tasks(self, instructions: Sequence[str], device: torch.device) -> Tensor:
        return torch.tensor(_task_rows(self._known, instructions, "a start"), device=device)

    def forward(self, pictures: Tensor, tasks: Tensor) -> Tensor:
        """[B, T, H, W, 3] in [-1, 1] and [B] rows to [B, T] logits."""
        features = self.visual_encoder(_images(pictures)).unflatten(0, pictures.shape[:2])
        task = self.task_embedding(tasks)[:, None].expand(-1, features.shape[1], -1)
        return self.fusion_layer(torch.cat([features, task], dim=2))[..., 0]


def _task_rows(known: Sequence[str], instructions: Sequence[str], source: str) -> list[int]:
    rows = {text.casefold(): row for row, text in enumerate(known)}
    for text in instructions:
        if text.strip().casefold() not in rows:
            raise OneiroError(
                f"This world cannot score the instruction {text!r:.200} of {source}. "
                f"Use one of: {'; '.join(known)}."
            )
    return [rows[text.strip().casefold()] for text in instructions]


def _images(pictures: Tensor) -> Tensor:
    return pictures.flatten(0, 1).permute(0, 3, 1, 2)
