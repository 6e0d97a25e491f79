"""Training the dynamics, and replaying recorded actions through them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from oneiro.algorithms.fitting.latents import LatentStore, Windows
from oneiro.algorithms.fitting.settings import WorldTraining
from oneiro.backend.device import mixed_precision, scaled_to_card
from oneiro.training.fit_loop import BatchLoss
from oneiro.training.ranks import Ranks
from oneiro.world_model.video.config import CHUNK, CLEAN_LATENTS, FRAMES_PER_LATENT
from oneiro.world_model.video.flow import flow_loss, training_levels
from oneiro.world_model.video.model import World

GPU_REPLAY_PIXELS, CPU_REPLAY_PIXELS, MOST_REPLAYS = 2**22, 2**20, 1024
# Pixels times the Wan decoder's width, whose activations dwarf those of the other codecs.
WAN_REPLAY_SIZE = 2**27


class _Examples(NamedTuple):
    latents: Tensor  # [B, C, 4, h, w]
    actions: Tensor  # [B, 13, D] scaled
    noise: Tensor  # [B, C, 4, h, w]
    sigma: Tensor  # [B]
    memory_sigma: Tensor  # [B]
    weight: Tensor  # [B]


class _Objective:
    """Draws noised windows, and scores the dynamics on them."""

    def __init__(self, world: World, store: LatentStore, settings: WorldTraining) -> None:
        self._world, self._store, self._settings = world, store, settings
        levels = training_levels(world.config.sampler.shift)
        self._sigmas, self._weights = (table.to(world.device) for table in levels)

    def draw(self, count: int, random: torch.Generator | None = None) -> _Examples:
        windows, device = self._store.draw(count, random), self._world.device
        level = torch.randint(len(self._sigmas), (count,), generator=random, device=device)
        kind, memory = torch.rand(2, count, generator=random, device=device)
        # The schedule gives pure noise no weight, yet one-step sampling sees nothing else.
        pure = kind < self._settings.pure_noise_share
        return _Examples(
            windows.latents,
            self._world.scale_actions(windows.actions),
            torch.randn(windows.latents.shape, generator=random, device=device),
            torch.where(pure, 1, self._sigmas[level]),
            memory * self._settings.memory_noise,
            torch.where(pure, 1, self._weights[level]),
        )

    def losses(self, examples: _Examples) -> Tensor:
        with mixed_precision(self._world.device):
            errors = flow_loss(self._world.dynamics, *examples[:5], self._settings.huber)
        return examples.weight * errors


def dynamics_loss(
    world: World, store: LatentStore, settings: WorldTraining, ranks: Ranks, batch: int
) -> BatchLoss:
    """All ranks draw the same batch and each takes its share, so their number changes nothing."""
    objective, batch = _Objective(world, store, settings), max(batch, ranks.count)
    share = ranks.share(batch)

    def loss(_done: Tensor) -> Tensor:
        own = _Examples(*(values[share.start : share.stop] for values in objective.draw(batch)))
        return objective.losses(own).sum() * (ranks.count / batch)

    return loss


def held_out_loss(
    world: World, store: LatentStore, settings: WorldTraining, batch: int, batches: int
) -> Callable[[], float]:
    """Every call sees the same windows under the same noise."""
    objective = _Objective(world, store, settings)

    @torch.no_grad()
    def loss() -> float:
        random = torch.Generator(world.device).manual_seed(settings.seed)
        losses = [objective.losses(objective.draw(batch, random)) for _ in range(batches)]
        return torch.cat(losses).mean().item()

    return loss


def episodes_per_pass(world: World) -> int:
    pixels = GPU_REPLAY_PIXELS if world.device.type == "cuda" else CPU_REPLAY_PIXELS
    if width := world.config.codec.settings.video_decoder_width:
        pixels = min(pixels, scaled_to_card(WAN_REPLAY_SIZE, world.device) // width)
    return min(MOST_REPLAYS, max(1, pixels // world.config.spec.pixels))


@torch.no_grad()
def replay(
    world: World, store: LatentStore, episodes: Tensor, lengths: Tensor
) -> Iterator[tuple[Tensor, Windows]]:
    """Imagine episodes for `lengths` steps, from their first frame and recorded actions alone.

    Yields, chunk by chunk, which of `episodes` still run, and windows with imagined latents.
    """
    memory = store.windows(episodes, torch.zeros_like(episodes)).latents[:, :, 1]
    for step in range(0, int(lengths.max()), CHUNK):
        # Finished episodes ride along: on a GPU, each new batch size costs more than they do.
        real = store.windows(episodes, torch.full_like(episodes, step))
        clean = torch.stack([real.latents[:, :, 0], memory], dim=2)
        noise = torch.randn_like(real.latents[:, :, CLEAN_LATENTS:])
        with mixed_precision(world.device):
            imagined = real._replace(latents=world.generate(clean, real.actions, noise).float())
            memory = _next_memory(world, store, episodes, imagined.latents)
        running = (lengths > step).nonzero().flatten()
        yield running, Windows(*(values[running] for values in imagined))


def _next_memory(world: World, store: LatentStore, episodes: Tensor, window: Tensor) -> Tensor:
    """As imagination gets it: carried over, or decoded and encoded again."""
    if not store.whole_windows:
        return window[:, :, -1]
    clip = store.first_frames[episodes, None], world.decode(window, FRAMES_PER_LATENT)
    return world.encode(torch.cat(clip, dim=1))[:, :, 1].float()
