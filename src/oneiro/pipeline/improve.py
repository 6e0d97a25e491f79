"""`improve`, from resolved settings to its result."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from oneiro.core.errors import OneiroError
from oneiro.core.files import is_vacant, remove, write_document
from oneiro.core.monitor import SILENT, Monitor
from oneiro.core.ownership import begin_record
from oneiro.core.records import to_plain
from oneiro.envs.spares import keeping_simulators
from oneiro.evaluation.rounds import ImproveFolder, Waiting, budgets_of_kept
from oneiro.pipeline.finetune.settings import FinetuneRecipe
from oneiro.pipeline.loop import run_rounds
from oneiro.pipeline.plan import Plan
from oneiro.pipeline.resolve import ImproveSettings
from oneiro.pipeline.robot.briefing import briefing
from oneiro.pipeline.robot.source import OperatorSource
from oneiro.pipeline.simulator import SimulatorSource
from oneiro.pipeline.stage import EpisodeSource, RunContext, Stage
from oneiro.policies.residual.naming import named_base, naming_base
from oneiro.runs.resume import check_output_folder
from oneiro.training.ranks import rank_count
from oneiro.wire.urls import is_url


def improve(
    settings: ImproveSettings,
    out: Path,
    device: torch.device,
    *,
    source: str = "the flags",
    workers: int = 1,
    resume: bool = False,
    overwrite: bool = False,
    dry_run: bool = False,
    monitor: Monitor = SILENT,
) -> dict[str, Any]:
    """Returns what `--json` prints. `source` is how errors name the recipe."""
    if rank_count() > 1:
        raise OneiroError("`improve` runs on one device. Start it without torchrun.")
    run, policy = ImproveFolder(out), str(settings.policy)
    # The residuals of this run have a served policy as their base, and the user has named it.
    with naming_base(policy if is_url(policy) else named_base()):
        plan, stages = _plan_and_stages(settings, source, run)
        _check_folder(plan, run, overwrite, resume)
        changed_tables = plan.check_resume(run, device) if resume and run.exists() else []
        monitor.warn_each(plan.warnings)
        if plan.robot:
            for note in briefing(plan, plan.robot):
                monitor.info(note)
        if dry_run:
            return _dry_run_summary(plan, device)

        begin_record(run.path)
        if overwrite:
            # The first is the run's record, which is replaced below.
            for path in run.entries()[1:]:
                remove(path)
        plan.set_aside_outdated(run, changed_tables, monitor)
        write_document(run.record, "improve", plan.record(device))
        context = RunContext(plan, _episode_source(plan), run, device, workers, monitor)
        with keeping_simulators() if plan.keeps_simulators else nullcontext():
            waiting = run_rounds(context, stages)
        return _summary(plan, run, waiting)


def _plan_and_stages(
    settings: ImproveSettings, source: str, run: ImproveFolder
) -> tuple[Plan, Sequence[Stage]]:
    """Only the chosen method's modules are imported."""
    if isinstance(settings, FinetuneRecipe):
        from oneiro.pipeline.finetune.plan import plan_finetuning
        from oneiro.pipeline.finetune.stages import STAGES

        return plan_finetuning(settings, source, run), STAGES
    from oneiro.pipeline.residual.plan import plan_residual_run
    from oneiro.pipeline.residual.stages import STAGES

    return plan_residual_run(settings, source, run), STAGES


def _episode_source(plan: Plan) -> EpisodeSource:
    if plan.robot is None:
        return SimulatorSource()
    if not plan.robot.is_limited:
        return OperatorSource(plan.robot)
    from oneiro.pipeline.robot.sessions import SessionSource

    return SessionSource(plan.robot)


def _check_folder(plan: Plan, run: ImproveFolder, overwrite: bool, resume: bool) -> None:
    inputs, entries = plan.input_paths(), run.entries()
    check_output_folder(
        run.path, run.record.name, overwrite, resume, inputs=inputs, entries=entries
    )
    if overwrite and not is_vacant(run.recordings):
        raise OneiroError(
            f"{run.recordings} holds episodes that you recorded, and a new run must not take them "
            "for its own trials. Choose another --out, and name them in `datasets` to reuse them."
        )


def _dry_run_summary(plan: Plan, device: torch.device) -> dict[str, Any]:
    record = plan.record(device)
    return {
        "dry_run": True,
        "device": record.device,
        "settings": record.settings,
        "recorded_episodes": list(plan.recorded),
        "promotion_level": plan.promotion_level,
        "measured_episodes": plan.measured_episodes,
        "robot_minutes": plan.robot_minutes,
        "computing_minutes": plan.computing_minutes(device),
    }


def _summary(plan: Plan, run: ImproveFolder, waiting: Waiting | None) -> dict[str, Any]:
    rounds, final = run.finished_rounds(), run.read_final()
    return {
        "run": str(run.path),
        "status": "waiting" if waiting else "finished",
        "waiting": to_plain(waiting),
        "promoted": any(result.promoted for result in rounds),
        "policy": str(run.policy if run.promoted() else plan.settings.policy or plan.policy),
        "budget": plan.settings.budget,
        "real_episodes": run.real_episodes(),
        "safety_budgets": to_plain(budgets_of_kept(rounds)) or dict.fromkeys(plan.safety.budgets),
        "rounds": to_plain(rounds),
        "final": final.to_json() if final else None,
        "report": str(run.report),
    }
