"""Playing the rounds in turn, and handing back only a policy that was shown to be better."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch

from oneiro.core.errors import OneiroError
from oneiro.core.files import copy_folder, fingerprint, is_vacant, remove, write_document
from oneiro.core.monitor import SILENT, Monitor
from oneiro.core.ownership import begin_record, require_own
from oneiro.core.records import to_plain
from oneiro.evaluation.comparison.safety import explain_budget
from oneiro.evaluation.rounds import ImproveFolder, Round, Waiting, WaitingError, budgets_of_kept
from oneiro.pipeline.final import measure_finally
from oneiro.pipeline.outset import prepare
from oneiro.pipeline.plan import Plan
from oneiro.report.rounds import write_rounds_report
from oneiro.runs.resume import check_output_folder

PlanT = TypeVar("PlanT", bound=Plan)


def check_improve_folder(
    plan: Plan, run: ImproveFolder, device: torch.device, resume: bool, overwrite: bool
) -> None:
    check_output_folder(run.path, run.record.name, overwrite, resume)
    for path in plan.input_paths():
        if any(path.resolve().is_relative_to(own.resolve()) for own in run.entries()):
            raise OneiroError(f"The input {path} would be overwritten. Choose another --out.")
    if overwrite and not is_vacant(run.recordings):
        raise OneiroError(
            f"{run.recordings} holds episodes that you recorded, and a new run must not take them "
            "for its own trials. Choose another --out, and name them in `datasets` to reuse them."
        )
    if overwrite:
        require_own(run.entries())
    if resume and run.exists():
        plan.require_same(run, device)


def play_rounds(
    plan: PlanT,
    play_round: Callable[[PlanT, ImproveFolder, int, torch.device, int, Monitor], Round],
    run: ImproveFolder,
    device: torch.device,
    *,
    workers: int = 1,
    resume: bool = False,
    overwrite: bool = False,
    monitor: Monitor = SILENT,
) -> dict[str, Any]:
    check_improve_folder(plan, run, device, resume, overwrite)
    begin_record(run.path)
    for path in run.entries()[1:] if overwrite else ():
        remove(path)
    if resume and run.exists():
        plan.reopen(run, device, monitor)
    for warning in plan.warnings:
        monitor.warn(warning)
    write_document(run.record, "improve", plan.record(device))
    others = "making the baseline and " if plan.stages.demonstrations else ""
    monitor.info(
        f"Of {plan.loop.budget:,} real episodes, {sum(plan.recorded):,} will be recorded to learn "
        f"from, and the rest are for {others}measuring."
    )
    for note in plan.notes():
        monitor.info(note)
    _publish(run)
    prepare(plan, run, device, workers, monitor)
    for number in range(len(run.finished_rounds()) + 1, plan.loop.rounds + 1):
        try:
            result = play_round(plan, run, number, device, workers, monitor)
        except WaitingError as stop:
            write_document(run.waiting, "waiting", stop.waiting)
            _publish(run)
            return _summary(plan, run, stop.waiting)
        write_document(run.round(number).record, "round", result)
        outcome = "Promoted" if result.promoted else "Kept the earlier policy"
        monitor.info(f"Round {number} of {plan.loop.rounds}: {outcome}. {result.reason}")
        for channel, check in result.safety_budgets.items():
            monitor.info(f"The new policy: {explain_budget(channel, check)}")
        _publish(run)
    remove(run.latents)
    if plan.stages.final:
        measure_finally(plan, run, device, workers, monitor)
        _publish(run)
    for folder in (run.rounds, *run.rounds.iterdir()):
        remove_leftovers(folder)
    return _summary(plan, run, None)


def remove_leftovers(folder: Path) -> None:
    """The work in progress of outputs that are whole, which a kill kept from being removed."""
    for suffix in ("fitting", "fitting.removed.partial", "unfinished.json"):
        for path in folder.glob(f".*.{suffix}"):
            if (folder / path.name.removesuffix(f".{suffix}").lstrip(".")).exists():
                remove(path)


def _summary(plan: Plan, run: ImproveFolder, waiting: Waiting | None) -> dict[str, Any]:
    rounds = run.finished_rounds()
    return {
        "run": str(run.path),
        "status": "waiting" if waiting else "finished",
        "waiting": to_plain(waiting),
        "promoted": any(found.promoted for found in rounds),
        "policy": str(run.policy if run.promoted() else plan.given_policy),
        "budget": plan.loop.budget,
        "real_episodes": run.real_episodes(),
        "safety_budgets": to_plain(budgets_of_kept(rounds)) or dict.fromkeys(plan.budgets),
        "rounds": to_plain(rounds),
        "final": final.to_json() if (final := run.read_final()) else None,
        "report": str(run.report),
    }


def _publish(run: ImproveFolder) -> None:
    """The rounds' records are what counts, so a kill in here is mended on resuming."""
    if (best := run.promoted()) and fingerprint(best) != fingerprint(run.policy):
        copy_folder(best, run.policy)
    write_rounds_report(run)
