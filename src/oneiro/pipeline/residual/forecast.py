"""Roughly how long a run of the residual method computes, for `improve --dry-run`."""

from __future__ import annotations

from typing import NamedTuple

import torch

from oneiro.backend.device import cpu_has_bf16
from oneiro.pipeline.residual.settings import ResidualRecipe


class Seconds(NamedTuple):
    picture: float
    fit_step: float
    train_step: float


# From an H100, and from one core of an EPYC with and without its bf16 instructions.
ON_GPU = Seconds(0.001, 0.002, 0.004)
ON_CORE_BF16, ON_CORE = Seconds(0.02, 0.025, 0.05), Seconds(0.055, 0.08, 0.12)
MOST_USEFUL_CORES = 8


def computing_minutes(settings: ResidualRecipe, pictures: float, device: torch.device) -> float:
    """For encoding so many `pictures`, and for each round's fit and training."""
    pace, cores = ON_GPU, 1
    if device.type == "cpu":
        pace = ON_CORE_BF16 if cpu_has_bf16() else ON_CORE
        cores = min(torch.get_num_threads(), MOST_USEFUL_CORES)
    fit, train = settings.residual.fit, settings.residual.train
    learning = fit.steps * pace.fit_step + train.iterations * pace.train_step
    return (pictures * pace.picture + settings.rounds * learning) / cores / 60
