"""The critic: each event's discounted chance from a latent state on."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from oneiro.algorithms.residual.optimise import Bursts, optimise
from oneiro.algorithms.residual.settings import DynamicsSettings
from oneiro.world_model.latent.model import LatentWorld
from oneiro.world_model.latent.transitions import FoldSampler, Transitions

LEARNING_RATE, WEIGHT_DECAY = 1e-3, 0.1
# A few hundred outcomes are soon learned by heart without it.
INPUT_NOISE = 0.5


def critic_errors(world: LatentWorld, latents: Tensor, returns: Tensor) -> Tensor:
    """[M, B] for [M, B, Z] states and their [M, B, E] returns."""
    logits = world.critic(latents + INPUT_NOISE * torch.randn_like(latents))
    return F.binary_cross_entropy_with_logits(logits, returns, reduction="none").mean(dim=2)


def fit_critic(world: LatentWorld, data: Transitions, settings: DynamicsSettings) -> Bursts:
    """To the recorded returns. The audit tests this critic, and the actor-critic begins with it."""
    returns, sample = data.returns(world.config.discount), FoldSampler(data, data.within_reach)

    def loss() -> Tensor:
        rows = sample(settings.batch)
        return critic_errors(world, data.latents[rows], returns[rows]).mean()

    weights = world.critic.parameters(), LEARNING_RATE, WEIGHT_DECAY
    return optimise(loss, [weights], settings.critic_steps)
