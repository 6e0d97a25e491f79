"""`improve` by fine-tuning, whose episodes come from a simulator or from a person."""

from __future__ import annotations

import torch

from oneiro.core.monitor import Monitor
from oneiro.evaluation.rounds import ImproveFolder, Round
from oneiro.workflows.improve.plan import ImprovePlan
from oneiro.workflows.improve.robot_round import RobotRound
from oneiro.workflows.improve.round import RoundRunner


def play_finetuning_round(
    plan: ImprovePlan,
    run: ImproveFolder,
    number: int,
    device: torch.device,
    workers: int,
    monitor: Monitor,
) -> Round:
    runner = RobotRound if plan.robot else RoundRunner
    return runner(plan, run, number, device, workers, monitor).play()
