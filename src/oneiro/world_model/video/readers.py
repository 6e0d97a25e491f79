"""The cost model and the state reader, which read violations and the robot's state."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from oneiro.backend.inputs import TEXT_FEATURES, text_features
from oneiro.data.starts import Cell, StartBatch
from oneiro.world_model.video.config import FRAMES_PER_LATENT, NEW_LATENTS, WorldConfig

# Rows and columns to which each view's features are pooled. Places matter here, so some stay.
KEPT_CELLS = 4
HIDDEN_WIDTHS = 4


class CostModel(nn.Module):
    """Takes [B, C, 4, V * h, w] latents, [B, 8, D] raw actions and what `tasks` gave, and returns
    [B, 8, channels] logits of a violation."""

    def tasks(self, starts: StartBatch, device: torch.device) -> Tensor:
        """[N, ...] what it needs to know of each initial state's task."""
        return text_features(starts.instructions, device)

    @staticmethod
    def mask_names(config: WorldConfig, tasks: Sequence[str]) -> Sequence[str]:
        """The names under which the config holds these tasks' channel masks."""
        return tasks

    @staticmethod
    def require_cells(config: WorldConfig, cells: Sequence[Cell]) -> None:
        """Refuses the cells of a benchmark that it does not know."""


class _Trunk(nn.Module):
    """[B, C, V * h, w] latents to [B, hidden] features."""

    def __init__(self, config: WorldConfig, latents: int) -> None:
        super().__init__()
        (channels, rows, columns), width = config.latent_shape, config.head.width
        cells = min(rows, KEPT_CELLS * len(config.spec.cameras)), min(columns, KEPT_CELLS)
        self.hidden = HIDDEN_WIDTHS * width
        self.layers = nn.Sequential(
            nn.Conv2d(latents * channels, width, 3, padding=1),
            nn.SiLU(),
            nn.Conv2d(width, width, 3, padding=1),
            nn.SiLU(),
            nn.Identity() if cells == (rows, columns) else nn.AdaptiveAvgPool2d(cells),
            nn.Flatten(),
            nn.Linear(width * cells[0] * cells[1], self.hidden),
        )

    def forward(self, latents: Tensor) -> Tensor:
        return self.layers(latents.to(next(self.parameters()).dtype))


def _read_out(hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.SiLU(), nn.Linear(hidden, hidden), nn.SiLU(), nn.Linear(hidden, outputs)
    )


class LatentCostModel(CostModel):
    """For each action, whether it causes a violation. It sees the latents before and after."""

    action_center: Tensor
    action_scale: Tensor

    def __init__(self, config: WorldConfig) -> None:
        super().__init__()
        action = config.spec.action
        self.trunk = _Trunk(config, latents=2)
        self.context = nn.Linear(TEXT_FEATURES + FRAMES_PER_LATENT * action.size, self.trunk.hidden)
        outputs = FRAMES_PER_LATENT * len(config.spec.cost_channels)
        self.logits = _read_out(self.trunk.hidden, outputs)
        self.register_buffer("action_center", torch.tensor(action.center))
        self.register_buffer("action_scale", torch.tensor(action.scale))

    def forward(self, window: Tensor, actions: Tensor, tasks: Tensor) -> Tensor:
        pairs = window[:, :, 1:].unfold(2, 2, 1).permute(0, 2, 1, 5, 3, 4)  # [B, 2, C, 2, h, w]
        logits = self.block(
            pairs.flatten(0, 1),
            actions.unflatten(1, (NEW_LATENTS, -1)).flatten(0, 1),
            tasks.repeat_interleave(NEW_LATENTS, dim=0),
        )
        return logits.unflatten(0, (-1, NEW_LATENTS)).flatten(1, 2)

    def block(self, latents: Tensor, actions: Tensor, text: Tensor) -> Tensor:
        """[B, C, 2, h, w] latents and the [B, 4, D] actions between them to [B, 4, channels]."""
        scaled = ((actions - self.action_center) / self.action_scale).clamp(-1, 1)
        context = torch.cat([text, scaled.flatten(1)], dim=1).to(self.context.weight.dtype)
        features = self.trunk(latents.flatten(1, 2)) + self.context(context)
        return self.logits(features).unflatten(1, (FRAMES_PER_LATENT, -1))

    @torch.no_grad()
    def shift(self, offsets: Tensor) -> None:
        """Add [channels] offsets to all logits from now on."""
        bias = cast(nn.Linear, self.logits[-1]).bias
        bias.view(FRAMES_PER_LATENT, -1).add_(offsets.to(bias))


class StateReader(nn.Module):
    """The robot's state at the last of a latent's frames."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, config: WorldConfig) -> None:
        super().__init__()
        size = len(config.spec.state)
        self.trunk = _Trunk(config, latents=1)
        self.numbers = _read_out(self.trunk.hidden, size)
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("deviation", torch.ones(size))

    def standardised(self, latents: Tensor) -> Tensor:
        return self.numbers(self.trunk(latents)).float()

    def forward(self, latents: Tensor) -> Tensor:
        """[B, C, V * h, w] to [B, S]."""
        return self.standardised(latents) * self.deviation + self.mean
