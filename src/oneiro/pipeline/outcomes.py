"""From audits, training logs and evaluations to the entries of a round's record."""

from __future__ import annotations

import shlex
from dataclasses import replace
from typing import Any, Literal

from oneiro.evaluation.audits.criteria import Audit
from oneiro.evaluation.audits.cross_validation import LatentAudit
from oneiro.evaluation.comparison.promotion import decide
from oneiro.evaluation.comparison.safety import check_budgets
from oneiro.evaluation.comparison.verdict import compare_safety, safety_warning
from oneiro.evaluation.results import WORRYING_GAP, Evaluation, Score
from oneiro.evaluation.rounds import Round, RoundScore, episodes_spent
from oneiro.pipeline.plan import Plan
from oneiro.pipeline.stage import RoundState


def audit_outcome(audit: Audit | LatentAudit) -> Literal["trusted", "failed", "too few episodes"]:
    if audit.trusted:
        return "trusted"
    return "failed" if audit.failed else "too few episodes"


def audit_remedy(state: RoundState[Any], table: str) -> str:
    """What a user can do after a failed audit. `table` holds the world model's settings."""
    recorded, is_last = state.recorded_datasets, state.number == state.plan.settings.rounds
    later = "" if is_last else "The next round's episodes may mend it. "
    return (
        f"{later}To fit again on the same episodes, change {table} in a recipe, for instance to "
        "more steps, and pass --resume. If the round has measured a policy, begin a run with "
        f"another --out and --datasets {shlex.join(map(str, recorded))} instead."
    )


def _measured(score: Score) -> RoundScore:
    measured = RoundScore(score.success, score.success_interval, score.episodes)
    if not score.violations:
        return measured
    return replace(measured, unsafe=score.unsafe, safe_success=score.safe_success)


def with_verdict(result: Round, evaluation: Evaluation, plan: Plan) -> Round:
    """The round's record with its measurement, and with whether its policy is promoted."""
    baseline = evaluation.baseline
    assert baseline is not None
    if evaluation.safety_comparison is None:  # It may have been saved before there were any.
        evaluation = replace(evaluation, safety_comparison=compare_safety(baseline, evaluation))
    promoted, reason = decide(evaluation, plan.settings.verdicts, bool(plan.safety.budgets))
    warnings = [*result.warnings, *(text for text in evaluation.warnings if text not in reason)]
    if result.imagined and (gap := result.imagined.success - evaluation.success) > WORRYING_GAP:
        warnings.append(
            f"Imagined success is {100 * gap:.0f} points above measured success. "
            "The policy may be exploiting the world model."
        )
    return replace(
        result,
        real_episodes=result.real_episodes + episodes_spent(evaluation),
        measured=_measured(evaluation),
        measured_before=_measured(baseline),
        verdict=evaluation.verdict,
        less_safe=safety_warning(evaluation) is not None,
        safety_budgets=check_budgets(evaluation, plan.safety.budgets),
        safety_budgets_before=check_budgets(baseline, plan.safety.budgets),
        promoted=promoted,
        reason=reason,
        warnings=tuple(warnings),
    )
