"""An actor-critic on short imagined rollouts from recorded frames."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from oneiro.algorithms.optimise import optimise
from oneiro.world_model.transitions import FOLDS, FoldSampler


def train_actor(world, actor, data, settings):
    discount, critic = world.config.discount, world.critic
    returns, sample = data.returns(discount), FoldSampler(data)
    members = torch.arange(FOLDS, device=returns.device)[:, None]

    def explore(latents):
        residuals = actor(latents)
        means.append(residuals)
        return residuals + settings.exploration * torch.randn_like(residuals[:1])

    def noisy(latents, scale):
        return latents + scale * torch.randn_like(latents)

    def loss() -> Tensor:
        means.clear()
        rows = torch.randint(len(data), (settings.batch,), device=returns.device)
        starts = noisy(data.latents[rows], settings.start_noise).expand(FOLDS, -1, -1)
        rollout = world.imagine(starts, explore, settings.rollout)
        imagined = rollout.returns(critic(rollout.latents[-1], True).sigmoid(), discount)[0]
        score = imagined[..., 0]
        worth = score.mean(0) - settings.pessimism * (score.var(0) + 1e-6).sqrt()
        actor_loss = settings.penalty * torch.stack(means).square().mean() - worth.mean()
        means.clear()
        real = sample(settings.batch)
        inputs = noisy(torch.cat([starts, data.latents[real]], 1), settings.critic_noise)
        targets = torch.cat([imagined.detach(), returns[real]], 1)
        errors = F.binary_cross_entropy_with_logits(critic(inputs), targets, reduction="none")
        dreamed, seen = errors.mean(2).chunk(2, 1)
        share = settings.real_share
        return actor_loss + share * seen.mean() + (1 - share) * (dreamed * (data.folds[rows] != members)).mean()

    means = []
    groups = [(actor.parameters(), settings.learning_rate, 0.01), (critic.parameters(), settings.critic_rate, settings.critic_decay)]
    return optimise(loss, groups, settings.steps)


def fit_critic(world, data, settings, steps):
    returns, sample = data.returns(world.config.discount), FoldSampler(data)
    def loss():
        rows = sample(settings.batch)
        latents = data.latents[rows]
        return F.binary_cross_entropy_with_logits(world.critic(latents + settings.critic_noise * torch.randn_like(latents)), returns[rows])
    return optimise(loss, [(world.critic.parameters(), settings.critic_rate, settings.critic_decay)], steps)
