"""Rolling a policy out with exploration, and keeping what the update needs."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from oneiro.algorithms.grpo.settings import GrpoSettings
from oneiro.backend.device import sent_to
from oneiro.backend.noise import Place, RowNoise, derive_seed
from oneiro.core.interfaces import Observation, Trace
from oneiro.policies.base import TrainablePolicy
from oneiro.rollout.loop import roll_out


@dataclass(frozen=True)
class Experience:
    """B episodes of up to T chunks of K steps, of which N chunks were really run."""

    rewards: Tensor  # [B, T, K]
    dones: Tensor  # [B, T, K]
    succeeded: Tensor  # [B]
    trace: Trace  # [N, ...]
    episode_of: Tensor  # [N]
    order: Tensor  # [N] on the host: sorts the chunks of all ranks as one rank would have run them
    costs: Tensor  # [B, T, K, C]
    counted: Tensor  # [B, C] false where the episode's task masks the channel
    discarded: bool = False
    """True on a rank with no share of the groups, which plays one only to keep step."""

    def to_pool(self, values: Tensor) -> Tensor:
        """What this rank adds of [B, ...] `values` to those of all ranks, on the host."""
        return values.cpu()[:0] if self.discarded else values.cpu()


def gather_experience(
    policy: TrainablePolicy,
    env: Any,
    starts: Any,
    settings: GrpoSettings,
    steps: int,
    seed: int,
    place: Place,
) -> Experience:
    """Run `steps` actions from each call of the policy."""
    device = next(policy.parameters()).device
    first = env.reset(starts, settings.group_size, derive_seed(seed, "env"), place)
    noise = RowNoise(derive_seed(seed, "policy"), place.total, device, place.first)
    traces = []

    def explore(observation: Observation[Any]) -> Tensor:
        seen = observation.narrowed(env.spec, policy.spec)
        if settings.pixel_noise:
            frames = torch.as_tensor(seen.frames, device=device)
            grain = settings.pixel_noise * noise.normal(seen.rows, *frames.shape[1:])
            seen = replace(seen, frames=(frames + grain).round().clamp(0, 255).to(torch.uint8))
        actions, trace = policy.sample(seen, steps, noise)
        traces.append(trace)
        return actions

    shape = (len(first.rows), -(-env.max_steps // steps), steps)
    rewards = torch.zeros(shape, device=device)
    dones = torch.zeros(shape, dtype=torch.bool, device=device)
    succeeded = torch.zeros(len(first.rows), dtype=torch.bool, device=device)
    costs = torch.zeros(*shape, len(env.spec.cost_channels), device=device)
    episode_of, order = [], []
    for chunk, (observation, actions, step) in enumerate(roll_out(env, first, explore)):
        rows, ran = sent_to(device, observation.rows), actions.shape[1]
        rewards[rows, chunk, :ran] = torch.as_tensor(step.reward, device=device)
        costs[rows, chunk, :ran] = torch.as_tensor(step.costs, device=device).float()
        dones[rows, chunk, ran - 1] = sent_to(device, step.done)
        succeeded[rows] = torch.as_tensor(step.success, device=device).any(dim=1)
        episode_of.append(rows)
        order.append(torch.as_tensor(chunk * place.total + place.first + observation.rows))
    trace = {name: torch.cat([part[name] for part in traces]) for name in traces[0]}
    counted = torch.ones_like(costs[:, 0, 0], dtype=torch.bool)
    return Experience(
        rewards, dones, succeeded, trace, torch.cat(episode_of), torch.cat(order), costs, counted
    )
