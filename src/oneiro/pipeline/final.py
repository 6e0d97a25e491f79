"""After the last round: a score to quote, from scenes that chose nothing."""

from __future__ import annotations

from dataclasses import replace

import torch

from oneiro.backend.device import release_memory
from oneiro.core.monitor import Monitor
from oneiro.evaluation.real.evaluate import evaluate
from oneiro.evaluation.rounds import ImproveFolder
from oneiro.pipeline.plan import Plan


def measure_finally(
    plan: Plan, run: ImproveFolder, device: torch.device, workers: int, monitor: Monitor
) -> None:
    """With no promotion there is nothing to quote."""
    if not (plan.stages.final and plan.final_env and run.promoted()) or run.final.exists():
        return
    release_memory()
    monitor.stage(f"Measuring {run.policy} against {plan.policy}, on scenes that chose nothing.")
    settings = replace(
        plan.judging(plan.stages.final), policy=str(run.policy), baseline=str(plan.policy),
        seed=plan.seed("final"),
    )  # fmt: skip
    evaluate(
        plan.final_env, settings, run.final, workers=workers, device=plan.acts_on(device),
        resume=True, monitor=monitor,
    )  # fmt: skip
