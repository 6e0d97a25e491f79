"""Training the success head on real and on imagined latents."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from oneiro.backend.device import mixed_precision
from oneiro.fitting.dynamics import replay
from oneiro.fitting.latents import LatentStore, Windows
from oneiro.world.model import World

EPISODES_PER_PASS = 256
LATENT_NOISE = 0.15


def imagined_windows(world: World, store: LatentStore, episodes: int) -> Windows:
    """Imagined latents under real labels: they teach the head what the world's errors look like."""
    chosen = torch.randperm(len(store), device=world.device)[:episodes]
    parts = [w for part in chosen.split(EPISODES_PER_PASS) for _, w in replay(world, store, part)]
    return Windows(*(torch.cat(values) for values in zip(*parts, strict=True)))


def head_loss(
    world: World, store: LatentStore, imagined: Windows, batch: int
) -> Callable[[], Tensor]:
    half = -(-batch // 2)

    def loss() -> Tensor:
        rows = torch.randint(len(imagined.latents), (half,), device=world.device)
        pairs = zip(store.draw(half), imagined, strict=True)
        windows = Windows(*(torch.cat([real, dreamt[rows]]) for real, dreamt in pairs))
        latents = windows.latents[:, :, 1:]
        with mixed_precision(world.device):
            logits = world.head(latents + LATENT_NOISE * torch.randn_like(latents), windows.text)
        return F.binary_cross_entropy_with_logits(logits.float(), windows.success.float())

    return loss
