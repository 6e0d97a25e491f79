"""Fitting a latent world model's dynamics, reward model and cost model to recorded transitions."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from oneiro.algorithms.residual.optimise import Bursts, optimise
from oneiro.algorithms.residual.settings import DynamicsSettings
from oneiro.world_model.latent.model import LatentWorld
from oneiro.world_model.latent.transitions import FoldSampler, Transitions

UNROLL = 3
INPUT_NOISE, WEIGHT_DECAY = 0.2, 0.1
# Of the reward and cost models' cross-entropy, beside the error of the next latent state.
EVENT_WEIGHT = 0.3


def fit_dynamics(world: LatentWorld, data: Transitions, settings: DynamicsSettings) -> Bursts:
    """Each member is unrolled on its own predictions, as it will be in imagination."""
    sample, last = FoldSampler(data), len(data) - 1
    ahead = torch.arange(UNROLL + 1, device=data.latents.device)[:, None, None]

    def loss() -> Tensor:
        first = sample(settings.batch)
        rows = (first + ahead).clamp(max=last)  # [T + 1, M, B]
        recorded = (ahead <= data.remaining[first]).unsqueeze(3)
        real, latents, logits = data.latents[rows], [], []
        latent = real[0] + INPUT_NOISE * torch.randn_like(real[0])
        for residuals in data.residuals[rows[:-1]]:
            latent, events = world(latent, residuals)
            latents.append(latent)
            logits.append(events)
        errors = F.huber_loss(torch.stack(latents), real[1:], reduction="none")
        misses = F.binary_cross_entropy_with_logits(
            torch.stack(logits), data.events[rows[:-1]], reduction="none"
        )
        misses = misses * data.labelled[rows[:-1]]
        return (errors * recorded[1:]).mean() + EVENT_WEIGHT * (misses * recorded[:-1]).mean()

    weights = world.dynamics.parameters(), settings.learning_rate, WEIGHT_DECAY
    return optimise(loss, [weights], settings.steps)
