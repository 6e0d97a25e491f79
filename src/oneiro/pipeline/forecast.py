"""Roughly how long a run of the residual method computes, for `improve --dry-run`."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from oneiro.backend.device import cpu_has_bf16
from oneiro.pipeline.residual_plan import ResidualRun
from oneiro.pipeline.tables import episodes_of


class Seconds(NamedTuple):
    picture: float
    fit_step: float
    train_step: float


# From an H100, and from one core of an EPYC with and without its bf16 instructions.
ON_GPU = Seconds(0.001, 0.002, 0.004)
ON_CORE_BF16, ON_CORE = Seconds(0.02, 0.025, 0.05), Seconds(0.055, 0.08, 0.12)
MOST_USEFUL_CORES = 8


def forecast(plan: ResidualRun, device: torch.device) -> dict[str, Any]:
    """Both times suppose that every episode lasts to its limit."""
    method, env = plan.stages.residual, plan.env
    measured = episodes_of(plan.stages.eval) + episodes_of(plan.stages.final)
    # Recorded frames are encoded for the fit, and those that a residual plays also as it acts.
    encoded = sum(plan.recorded) + sum(plan.recorded[1:]) + measured / 2
    pictures = encoded * math.ceil(env.max_steps / plan.chunk) * len(plan.loop.cameras)
    pace, cores = ON_GPU, 1
    if device.type == "cpu":
        pace = ON_CORE_BF16 if cpu_has_bf16() else ON_CORE
        cores = min(torch.get_num_threads(), MOST_USEFUL_CORES)
    learning = method.fit.steps * pace.fit_step + method.train.iterations * pace.train_step
    return {
        "measured_episodes": measured,
        "computing_minutes": (pictures * pace.picture + plan.loop.rounds * learning) / cores / 60,
        "robot_minutes": plan.loop.budget * env.max_steps / env.spec.fps / 60,
    }
