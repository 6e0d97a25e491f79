"""Flow matching: the noise schedule, the sampler and the training loss.

At noise level sigma a latent is (1 - sigma) * clean + sigma * noise. Its velocity is
noise - clean, and its timestep is 1000 * sigma.
"""

from __future__ import annotations

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from oneiro.world_model.video.config import CLEAN_LATENTS, SamplerConfig
from oneiro.world_model.video.dit import DiT, Dynamics

TRAINING_LEVELS = 1000


def noise_levels(steps: int, shift: float) -> Tensor:
    """[steps + 1] sigmas from 1 down to 0."""
    even = torch.linspace(1, 0, steps + 1)
    return shift * even / (1 + (shift - 1) * even)


def training_levels(shift: float) -> tuple[Tensor, Tensor]:
    """The sigmas that training draws from, and a loss weight for each that peaks at 0.5."""
    sigmas = noise_levels(TRAINING_LEVELS, shift)[:-1]
    bell = torch.exp(-2 * ((sigmas * 1000 - 500) / 1000) ** 2)
    return sigmas, (bell - bell.min()) / (bell - bell.min()).mean()


def sample(
    dit: Dynamics, clean: Tensor, actions: Tensor, noise: Tensor, sampler: SamplerConfig
) -> Tensor:
    """From anchor and memory [B, C, 2, h, w] and noise of that shape, the two new latents."""
    latents, denoise = noise, dit.given(actions)
    for sigma, following in pairwise(noise_levels(sampler.steps, sampler.shift).tolist()):
        timestep = torch.full((len(clean),), 1000 * sigma, device=clean.device)
        if sampler.bf16_timestep:  # The step itself still uses the exact sigma.
            timestep = timestep.bfloat16().float()
        output = denoise(torch.cat([clean, latents], dim=2), timestep, CLEAN_LATENTS)
        if dit.config.prediction == "velocity":
            latents = latents + (following - sigma) * output
        else:
            latents = output.to(latents.dtype).lerp(latents, following / sigma)
    return latents


def flow_loss(
    dit: DiT,
    window: Tensor,
    actions: Tensor,
    noise: Tensor,
    sigma: Tensor,
    memory_sigma: Tensor,
    huber: float | None = None,
) -> Tensor:
    """[B] errors on the new latents of [B, C, 4, h, w] windows. Sigmas are [B].

    The anchor stays clean. The memory is noised without the model being told.
    """
    levels = torch.stack([torch.zeros_like(sigma), memory_sigma, sigma, sigma], dim=1)
    noisy = window.lerp(noise, levels[:, None, :, None, None])
    target = noise - window if dit.config.prediction == "velocity" else window
    output = dit(noisy, 1000 * sigma, actions, first=CLEAN_LATENTS)
    output, target = output.float(), target[:, :, CLEAN_LATENTS:]
    if huber:
        errors = F.smooth_l1_loss(output, target, reduction="none", beta=huber)
    else:
        errors = (output - target) ** 2
    return errors.flatten(1).mean(dim=1)
