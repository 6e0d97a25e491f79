"""Training the dynamics, and replaying recorded actions through them."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from oneiro.backend.device import mixed_precision
from oneiro.fitting.latents import LatentStore, Windows
from oneiro.fitting.settings import WorldTraining
from oneiro.training.fit_loop import BatchLoss
from oneiro.world.config import CHUNK, CLEAN_LATENTS, FRAMES_PER_LATENT
from oneiro.world.flow import flow_loss, training_levels
from oneiro.world.model import World

GPU_REPLAY_PIXELS, CPU_REPLAY_PIXELS, MOST_REPLAYS = 2**22, 2**20, 1024


def dynamics_loss(world: World, store: LatentStore, how: WorldTraining, batch: int) -> BatchLoss:
    device = world.device
    sigmas, weights = (table.to(device) for table in training_levels(world.config.sampler.shift))

    def loss(_done: Tensor) -> Tensor:
        windows = store.draw(batch)
        level = torch.randint(len(sigmas), (batch,), device=device)
        # The schedule gives pure noise no weight, yet one-step sampling sees nothing else.
        pure = torch.rand(batch, device=device) < how.pure_noise_share
        sigma, weight = torch.where(pure, 1, sigmas[level]), torch.where(pure, 1, weights[level])
        memory_sigma = torch.rand(batch, device=device) * how.memory_noise
        noise, actions = torch.randn_like(windows.latents), world.scale_actions(windows.actions)
        with mixed_precision(device):
            errors = flow_loss(
                world.dynamics, windows.latents, actions, noise, sigma, memory_sigma, how.huber
            )
        return (weight * errors).mean()

    return loss


def episodes_per_pass(world: World) -> int:
    pixels = GPU_REPLAY_PIXELS if world.device.type == "cuda" else CPU_REPLAY_PIXELS
    return min(MOST_REPLAYS, max(1, pixels // world.config.spec.pixels))


@torch.no_grad()
def replay(world: World, store: LatentStore, episodes: Tensor) -> Iterator[tuple[Tensor, Windows]]:
    """Imagine episodes from their first frame and recorded actions alone.

    Yields, chunk by chunk, which of `episodes` still run, and windows with imagined latents.
    """
    memory = store.windows(episodes, torch.zeros_like(episodes)).latents[:, :, 1]
    for step in range(0, int(store.lengths[episodes].max()), CHUNK):
        # Finished episodes ride along: on a GPU, each new batch size costs more than they do.
        real = store.windows(episodes, torch.full_like(episodes, step))
        clean = torch.stack([real.latents[:, :, 0], memory], dim=2)
        noise = torch.randn_like(real.latents[:, :, CLEAN_LATENTS:])
        with mixed_precision(world.device):
            imagined = real._replace(latents=world.generate(clean, real.actions, noise).float())
            memory = _next_memory(world, store, episodes, imagined.latents)
        running = (store.lengths[episodes] > step).nonzero().flatten()
        yield running, Windows(*(values[running] for values in imagined))


def _next_memory(world: World, store: LatentStore, episodes: Tensor, window: Tensor) -> Tensor:
    """As imagination gets it: carried over, or decoded and encoded again."""
    if not store.whole_windows:
        return window[:, :, -1]
    clip = store.first_frames[episodes, None], world.decode(window, FRAMES_PER_LATENT)
    return world.encode(torch.cat(clip, dim=1))[:, :, 1].float()
