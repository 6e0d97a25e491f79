"""Training the cost model and the state reader."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from oneiro.algorithms.fitting.latents import LatentStore
from oneiro.algorithms.fitting.reward_model import Blocks, block_of
from oneiro.backend.device import mixed_precision
from oneiro.training.fit_loop import BatchLoss
from oneiro.world_model.video.config import FRAMES_PER_LATENT
from oneiro.world_model.video.readers import LatentCostModel, StateReader

# Violations are rare, so this share of the real examples is taken around them.
EVENT_SHARE = 0.3
LEAST_STD = 1e-6


def cost_loss(
    model: LatentCostModel, store: LatentStore, imagined: Blocks, batch: int, noise: float
) -> BatchLoss:
    """Half of a batch is imagined under real labels, to allow for the world model's errors."""
    half, device = -(-batch // 2), store.lengths.device
    events = (store.violations == 1).any(dim=1).nonzero().flatten()
    near = int(EVENT_SHARE * half) if len(events) else 0

    def loss(_done: Tensor) -> Tensor:
        rows = torch.randint(len(store.violations), (half,), device=device)
        if near:
            rows[:near] = events[torch.randint(len(events), (near,), device=device)]
        earlier = torch.randint(FRAMES_PER_LATENT, (half,), device=device)
        real = block_of(store.windows(*store.places_of(rows, earlier)), 0)
        drawn = torch.randint(len(imagined.latents), (half,), device=device)
        both = Blocks(*(torch.cat([a, b[drawn]]) for a, b in zip(real, imagined, strict=True)))
        latents = both.latents + noise * torch.randn_like(both.latents)
        with mixed_precision(device):
            logits = model.block(latents, both.actions, both.text)
        labels = both.violations.float()
        errors = F.binary_cross_entropy_with_logits(
            logits.float(), labels.nan_to_num(), reduction="none"
        )
        return _mean_where_known(errors, labels)

    return loss


@torch.no_grad()
def standardise(reader: StateReader, store: LatentStore) -> None:
    mean = store.states.nanmean(dim=0)
    std = (store.states - mean).square().nanmean(dim=0).sqrt()
    # As they will be stored, in half precision.
    reader.mean.copy_(mean.half())
    reader.deviation.copy_(std.clamp(min=LEAST_STD).half())


def state_loss(reader: StateReader, store: LatentStore, batch: int, noise: float) -> BatchLoss:
    """Real latents alone: it must read what a picture shows, not what really happened."""
    device = store.lengths.device

    def loss(_done: Tensor) -> Tensor:
        latents, states = store.moments(torch.randint(len(store.states), (batch,), device=device))
        with mixed_precision(device):
            predicted = reader.standardised(latents + noise * torch.randn_like(latents))
        wanted = (states - reader.mean) / reader.deviation
        errors = F.smooth_l1_loss(predicted, wanted.nan_to_num(), reduction="none", beta=0.1)
        return _mean_where_known(errors, wanted)

    return loss


@torch.no_grad()
def state_errors(reader: StateReader, store: LatentStore, most: int) -> list[float]:
    """The root mean square error of each number, on at most so many frames."""
    rows = (~store.states.isnan().any(dim=1)).nonzero().flatten()
    parts = map(store.moments, rows[:: max(1, -(-len(rows) // most))].split(256))
    errors = torch.cat([reader(latents) - states for latents, states in parts])
    return errors.square().mean(dim=0).sqrt().tolist()


def _mean_where_known(errors: Tensor, labels: Tensor) -> Tensor:
    known = ~labels.isnan()
    return (errors * known).sum() / known.sum().clamp(min=1)
