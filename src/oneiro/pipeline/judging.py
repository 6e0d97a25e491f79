"""Measuring a round's candidate, and writing down what came of it."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch

from oneiro.core.monitor import Monitor
from oneiro.evaluation.audits.criteria import Audit
from oneiro.evaluation.audits.cross_validation import LatentAudit
from oneiro.evaluation.comparison.promotion import decide
from oneiro.evaluation.comparison.safety import check_budgets
from oneiro.evaluation.comparison.verdict import compare_safety, safety_warning
from oneiro.evaluation.real.evaluate import evaluate
from oneiro.evaluation.results import WORRYING_GAP, Evaluation, Score, read_evaluation
from oneiro.evaluation.rounds import Round, RoundScore, episodes_spent
from oneiro.pipeline.plan import Plan


def measure_candidate(
    plan: Plan,
    number: int,
    candidate: Path,
    kept: Path | str,
    out: Path,
    device: torch.device,
    workers: int,
    monitor: Monitor,
) -> Evaluation:
    """Unless `out` already holds the result."""
    settings = replace(
        plan.judging(plan.stages.eval), policy=str(candidate), baseline=str(kept),
        seed=plan.seed("eval", number),
    )  # fmt: skip
    if not out.exists():
        # A benchmark's own layouts must not choose the policy that they will score.
        evaluate(
            plan.env.with_training_layouts(), settings, out, workers=workers,
            device=plan.acts_on(device), resume=True, monitor=monitor,
        )  # fmt: skip
    return read_evaluation(out)


def audit_outcome(found: Audit | LatentAudit) -> Literal["trusted", "failed", "too few episodes"]:
    return "trusted" if found.trusted else "failed" if found.failed else "too few episodes"


def after_a_failed_audit(recorded: Sequence[Path], table: str, goes_on: bool) -> str:
    """What a user can do. `recorded` are the run's datasets so far."""
    later = "The next round's episodes may mend it. " if goes_on else ""
    return (
        f"{later}To fit again on the same episodes, change {table} in a recipe, for instance to "
        "more steps, and pass --resume. If the round has measured a policy, begin a run with "
        f"another --out and --datasets {shlex.join(map(str, recorded))} instead."
    )


def imagined_rate(row: dict[str, Any]) -> RoundScore | None:
    if "imagined/success" not in row:
        return None
    return RoundScore.from_share(row["imagined/success"], row["imagined/episodes"])


def _measured(score: Score) -> RoundScore:
    safety = (score.unsafe, score.safe_success) if score.violations else ()
    return RoundScore(score.success, score.success_interval, score.episodes, *safety)


def judged(result: Round, evaluation: Evaluation, plan: Plan) -> Round:
    baseline = evaluation.baseline
    assert baseline is not None
    if evaluation.safety_comparison is None:  # It may have been saved before there were any.
        evaluation = replace(evaluation, safety_comparison=compare_safety(baseline, evaluation))
    promoted, reason = decide(evaluation, plan.loop.verdicts, bool(plan.budgets))
    warnings = [*result.warnings, *(text for text in evaluation.warnings if text not in reason)]
    if result.imagined and (gap := result.imagined.success - evaluation.success) > WORRYING_GAP:
        warnings.append(
            f"Imagined success is {100 * gap:.0f} points above measured success. "
            "The policy may be exploiting the world."
        )
    return replace(
        result,
        real_episodes=result.real_episodes + episodes_spent(evaluation),
        measured=_measured(evaluation),
        measured_before=_measured(baseline),
        verdict=evaluation.verdict,
        less_safe=safety_warning(evaluation) is not None,
        safety_budgets=check_budgets(evaluation, plan.budgets),
        safety_budgets_before=check_budgets(baseline, plan.budgets),
        promoted=promoted,
        reason=reason,
        warnings=tuple(warnings),
    )
