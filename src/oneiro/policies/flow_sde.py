"""Flow-SDE: one denoising step made random, so that a flow policy has a likelihood.

Time runs from 1 (noise) to 0 (action). Arrays are [B, rows, numbers], and times [B].
"""

from __future__ import annotations

import math

import torch
from torch import Tensor


def step_times(steps: int) -> Tensor:
    return torch.linspace(1, 1 / steps, steps)


def chosen_steps(draws: Tensor, steps: int) -> Tensor:
    """From [B] normal draws, the number of each row's random step. All are equally likely."""
    return (torch.special.ndtr(draws) * steps).long().clamp(max=steps - 1)


def random_step(
    x: Tensor, velocity: Tensor, time: Tensor, steps: int, level: float, shared: bool = False
) -> tuple[Tensor, Tensor]:
    """The next state's mean and standard deviation.

    The mean is drawn inwards to make room for the noise. With noise that the rows share, that is
    done only to what they share.
    """
    time, length = time[:, None, None], 1 / steps
    variance = level**2 * time / torch.where(time == 1, length, 1 - time) * length
    inwards = variance / (2 * time) * (x + (1 - time) * velocity)
    inwards = inwards.mean(dim=1, keepdim=True) if shared else inwards
    return x - length * velocity - inwards, variance.sqrt()


def step_log_prob(after: Tensor, mean: Tensor, std: Tensor, shared: bool = False) -> Tensor:
    """For each number of `after`, which may hold only the first rows and numbers: those that ran.

    A shared draw's density is spread evenly over the rows.
    """
    mean = mean[:, : after.shape[1], : after.shape[2]]
    draw, rows = (after - mean) / std.clamp(min=1e-30), after.shape[1] if shared else 1
    draw = draw.mean(dim=1, keepdim=True) if shared else draw
    density = -draw.square() / 2 - std.clamp(min=1e-30).log() - math.log(2 * math.pi) / 2
    return torch.where(std > 0, density / rows, 0).expand_as(after)
