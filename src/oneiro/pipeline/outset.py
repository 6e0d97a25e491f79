"""Before the first round: the expert's demonstrations, and a policy cloned from them."""

from __future__ import annotations

from dataclasses import replace

import torch

from oneiro.core.monitor import Monitor
from oneiro.evaluation.rounds import ImproveFolder
from oneiro.fitting.cloning import clone_policy
from oneiro.pipeline.plan import Plan
from oneiro.rollout.collect import collect


def prepare(
    plan: Plan, run: ImproveFolder, device: torch.device, workers: int, monitor: Monitor
) -> None:
    if run.baseline.exists() or run.round(1).episodes.exists() or run.finished_rounds():
        return
    if recording := plan.stages.demonstrations:
        monitor.stage(f"Recording {recording.episodes} demonstrations.")
        settings = replace(recording, limit=recording.episodes, seed=plan.seed("demonstrations"))
        collect(
            plan.env, settings, run.demonstrations, workers=workers, device=str(device),
            resume=True, monitor=monitor,
        )  # fmt: skip
    if cloning := plan.stages.baseline:
        monitor.stage("Cloning a first policy.")
        clone_policy(
            plan.given_datasets(run), replace(cloning, seed=plan.seed("baseline")), run.baseline,
            device, workers=workers, resume=True, monitor=monitor,
        )  # fmt: skip
