"""The loop of both methods. It hands back only a policy that was shown to be better."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from oneiro.backend.device import release_memory
from oneiro.core.files import copy_folder, fingerprint, read_document, remove, write_document
from oneiro.evaluation.comparison.safety import explain_budget
from oneiro.evaluation.rounds import ImproveFolder, Round, Waiting
from oneiro.pipeline.bootstrap import bootstrap
from oneiro.pipeline.outcomes import with_verdict
from oneiro.pipeline.plan import Plan
from oneiro.pipeline.simulator import evaluate_in
from oneiro.pipeline.stage import RoundState, RunContext, Stage
from oneiro.report.rounds import write_rounds_report
from oneiro.training.tracking import track


def run_rounds(context: RunContext[Plan], stages: Sequence[Stage]) -> Waiting | None:
    """Goes on from where the run stopped. Returns what a person must do, if it needs one."""
    plan, run, monitor = context.plan, context.run, context.monitor
    rounds = plan.settings.rounds
    others = "making the baseline and " if plan.tables.demonstrations else ""
    monitor.info(
        f"Of {plan.settings.budget:,} real episodes, {sum(plan.recorded):,} will be recorded to "
        f"learn from, and the rest are for {others}measuring."
    )
    _publish(run)
    for earlier in run.finished_rounds():
        _track_round(run, earlier)
    bootstrap(context)
    for number in range(len(run.finished_rounds()) + 1, rounds + 1):
        result = _run_round(RoundState(**vars(context), number=number), stages)
        if isinstance(result, Waiting):
            write_document(run.waiting, "waiting", result)
            _publish(run)
            return result
        write_document(run.round(number).record, "round", result)
        _track_round(run, result)
        outcome = "Promoted" if result.promoted else "Kept the earlier policy"
        monitor.info(f"Round {number} of {rounds}: {outcome}. {result.reason}")
        for channel, check in result.safety_budgets.items():
            monitor.info(f"The new policy: {explain_budget(channel, check)}")
        _publish(run)
    _finish_run(context)
    return None


def _run_round(state: RoundState[Any], stages: Sequence[Stage]) -> Round | Waiting:
    """Runs the stages, and then measures the policy that they made against the kept one."""
    if state.folder.settled.is_file():  # The episode source has stored the stages' result.
        state.result = read_document(state.folder.settled, "round", Round)
    else:
        for stage in stages:
            if waiting := stage(state):
                return waiting
        state.episode_source.settle(state)

    if state.result.candidate is None:
        return state.result
    if state.number not in state.plan.settings.measured_rounds:
        return replace(state.result, reason=state.plan.why_unmeasured)
    evaluation = state.episode_source.measure(state)
    if isinstance(evaluation, Waiting):
        return evaluation
    return with_verdict(state.result, evaluation, state.plan)


def _finish_run(context: RunContext[Plan]) -> None:
    plan, run = context.plan, context.run
    remove(run.latents)
    if plan.tables.final and run.promoted() and not run.final.exists():
        _measure_on_held_out_scenes(context)
        _publish(run)
    if final := run.read_final():
        held_out = {
            "final/measured/success": final.success,
            "final/measured/episodes": final.episodes,
        }
        track(run.path, "round", plan.settings.rounds, held_out)
    for folder in (run.rounds, *run.rounds.iterdir()):
        remove_leftovers(folder)


def _track_round(run: ImproveFolder, result: Round) -> None:
    """Sends its figures to Weights & Biases, if the run is tracked there."""
    metrics: dict[str, float] = {
        "real_episodes": result.real_episodes,
        "promoted": int(result.promoted),
    }
    for name in ("imagined", "measured", "measured_before"):
        if score := getattr(result, name):
            metrics |= {f"{name}/success": score.success, f"{name}/episodes": score.episodes}
            if score.unsafe is not None:
                metrics[f"{name}/unsafe"] = score.unsafe
    track(run.path, "round", result.number, metrics)


def _measure_on_held_out_scenes(context: RunContext[Plan]) -> None:
    """The score to quote. The rounds' scenes were used for selection, so their scores flatter."""
    plan, run, monitor = context.plan, context.run, context.monitor
    assert plan.tables.final is not None
    assert plan.final_env is not None
    release_memory()
    monitor.stage(f"Measuring {run.policy} against {plan.policy}, on held-out scenes.")
    settings = replace(
        plan.eval_settings(plan.tables.final), policy=str(run.policy), baseline=str(plan.policy),
        seed=plan.seed("final"),
    )  # fmt: skip
    evaluate_in(plan.final_env, settings, run.final, context)


def remove_leftovers(folder: Path) -> None:
    """Hidden work files that a kill left beside outputs which are already finished."""
    for suffix in ("fitting", "fitting.removed.partial", "unfinished.json"):
        for path in folder.glob(f".*.{suffix}"):
            if (folder / path.name.removesuffix(f".{suffix}").lstrip(".")).exists():
                remove(path)


def _publish(run: ImproveFolder) -> None:
    """Brings RUN/policy and the report in line with the rounds' records, even after a kill."""
    if (best := run.promoted()) and fingerprint(best) != fingerprint(run.policy):
        copy_folder(best, run.policy)
    write_rounds_report(run)
