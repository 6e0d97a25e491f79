"""Training the reward model on real and on imagined latents."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from oneiro.algorithms.fitting.dynamics import episodes_per_pass, replay
from oneiro.algorithms.fitting.latents import LatentStore, Windows
from oneiro.algorithms.fitting.rivals import Rivals, find_rivals
from oneiro.core.monitor import Monitor
from oneiro.training.fit_loop import BatchLoss
from oneiro.world_model.video.config import CHUNK, FRAMES_PER_LATENT, NEW_LATENTS
from oneiro.world_model.video.model import World


class Blocks(NamedTuple):
    """What the reward and cost models read for four frames, and their labels."""

    latents: Tensor  # [B, C, 2, h, w]: the block before, and this one
    success: Tensor  # [B, 4]
    text: Tensor  # [B, TEXT_FEATURES]
    actions: Tensor  # [B, 4, D]
    violations: Tensor  # [B, 4, channels]


def imagined_blocks(world: World, store: LatentStore, episodes: int, monitor: Monitor) -> Blocks:
    """Imagined latents under real labels: they show what the world model's errors look like."""
    chosen = torch.randperm(len(store), device=world.device)[:episodes]
    parts, passes = [], chosen.split(episodes_per_pass(world))
    with monitor.task("replaying", len(passes)) as progress:
        for count, part in enumerate(passes, start=1):
            parts += [
                block_of(windows._replace(latents=windows.latents.half()), number)
                for _, windows in replay(world, store, part, store.lengths[part])
                for number in range(NEW_LATENTS)
            ]
            progress(count)
    return Blocks(*(torch.cat(values) for values in zip(*parts, strict=True)))


def real_blocks(store: LatentStore, count: int) -> Blocks:
    """Half come from the ends of episodes: a recording stops soon after its success."""
    device = store.lengths.device
    episodes = torch.randint(len(store), (count,), device=device)
    choices = (store.lengths[episodes] - FRAMES_PER_LATENT).clamp(min=1)
    from_end = torch.arange(count, device=device) % 2 == 0
    span = torch.where(from_end, choices.clamp(max=CHUNK), choices)
    back = (torch.rand(count, device=device) * span).long()
    steps = (choices - 1 - back).clamp(min=0) // store.stride * store.stride
    return block_of(store.windows(episodes, steps), 0)


def reward_model_loss(
    world: World, store: LatentStore, imagined: Blocks, batch: int, noise: float
) -> BatchLoss:
    half, rivals = -(-batch // 2), find_rivals(store)

    def loss(_done: Tensor) -> Tensor:
        rows = torch.randint(len(imagined.latents), (half,), device=world.device)
        pairs = zip(real_blocks(store, half)[:3], imagined[:3], strict=True)
        latents, success, text = (torch.cat([real, other[rows]]) for real, other in pairs)
        weights = None
        if rivals:
            latents, success, text, weights = _with_rivals(rivals, latents, success, text)
        noisy = latents + noise * torch.randn_like(latents)
        return world.reward_model.loss(noisy, text, success.float(), weights)

    return loss


def _with_rivals(
    rivals: Rivals, latents: Tensor, success: Tensor, text: Tensor
) -> tuple[Tensor, ...]:
    """The batch, then its successes as failures of other tasks, and a [B, 4] weight for each frame.

    No other frame is relabelled: a failure may have done the other task, and so may a long task
    on its way. A graph needs one batch size, so rows that show no success fill up, at no weight.
    """
    order = success.any(dim=1) + torch.rand(len(success), device=success.device)
    rows = order.topk(-(-len(success) // 4)).indices
    others, has_rival = rivals.draw(text[rows])
    return (
        torch.cat([latents, latents[rows]]),
        torch.cat([success, torch.zeros_like(success[rows])]),
        torch.cat([text, others]),
        torch.cat([torch.ones_like(success), success[rows] & has_rival[:, None]]).float(),
    )


def block_of(windows: Windows, number: int) -> Blocks:
    """The windows' first or second generated block."""
    success, actions, violations = (
        steps.split(FRAMES_PER_LATENT, dim=1)[number]
        for steps in (windows.success, windows.actions[:, -CHUNK:], windows.violations)
    )
    latents = windows.latents[:, :, 1 + number : 3 + number]
    return Blocks(latents, success, windows.text, actions, violations)
