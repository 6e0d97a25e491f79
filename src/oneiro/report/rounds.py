"""The page of an `improve` run: every round, and why it was or was not promoted."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from oneiro.core.files import read_document
from oneiro.core.spec import AUDIT_FILE
from oneiro.evaluation.audits.criteria import Audit
from oneiro.evaluation.audits.latent import read_latent_audit
from oneiro.evaluation.comparison.promotion import measured_rounds, promotion_level
from oneiro.evaluation.comparison.safety import (
    budgets_of_training,
    explain_budget,
    unmeasured_budget,
)
from oneiro.evaluation.results import Evaluation, read_evaluation
from oneiro.evaluation.rounds import ImproveFolder, Round, budgets_of_kept
from oneiro.report.chart import rounds_chart, success_chart
from oneiro.report.legend import legend_facts, logged_channels, stored_instructions
from oneiro.report.rendering import data_uri, flattened, write_page
from oneiro.report.round_clips import round_clips
from oneiro.report.sections import residual_facts, safety_facts

MOST_WORST_CASES = 3
MEDIA_TYPES = {".mp4": "video/mp4", ".webp": "image/webp"}


def write_rounds_report(run: ImproveFolder) -> Path:
    record, rounds = run.read(), run.finished_rounds()
    promoted, settings = [finished for finished in rounds if finished.promoted], record.settings
    measured = any(finished.measured or finished.exploring for finished in rounds)
    if settings.get("method") == "residual":
        cameras, training, verdicts = settings["cameras"], settings, 1
    else:
        cameras, training = settings["fit"]["cameras"], settings["train"]
        verdicts = len(measured_rounds(settings["rounds"], settings.get("scouting_rounds", ())))
    budgets, kept = budgets_of_training(training), budgets_of_kept(rounds)
    sections = [_section(finished, run, cameras, training) for finished in rounds]
    final = run.read_final()
    results = [section["result"] for section in sections if section["result"]]
    return write_page(
        run.report,
        "rounds.html",
        verdict="better" if promoted else "unchanged",
        record=record,
        settings=flattened(record.settings),
        level=promotion_level(verdicts, bool(budgets)),
        kept=[(check.verdict, explain_budget(channel, check)) for channel, check in kept.items()]
        or [("", unmeasured_budget(channel)) for channel in budgets],
        promoted=promoted,
        final=final,
        about=_about(run, settings, results[-1] if results else final),
        real_episodes=run.real_episodes(),
        waiting=run.read_waiting(),
        chart=rounds_chart(rounds) if measured else None,
        rounds=sections,
    )


def _about(
    run: ImproveFolder, settings: dict[str, Any], result: Evaluation | None
) -> dict[str, Any]:
    first, robot = run.round(1), settings.get("robot") or {}
    residual = settings.get("method") == "residual"
    datasets = first.episodes, run.recordings_of(1).rollouts
    instructions = robot.get("tasks") or stored_instructions(datasets, first.world, residual)
    env = settings["env"]
    channels = robot.get("channels") or logged_channels(first.train.read_metrics())
    return legend_facts(env, result, instructions, channels, residual=residual, on_robot=not env)


def _section(
    finished: Round, run: ImproveFolder, cameras: list[str], training: dict[str, Any]
) -> dict[str, Any]:
    """Users may delete a round's bulky parts, which spoils only their share of the page."""
    folder, trials = run.round(finished.number), run.recordings_of(finished.number).trials
    audited = folder.student_audit if folder.student_audit.exists() else folder.audit
    audit, rows = audited / AUDIT_FILE, folder.train.read_metrics()
    video = training.get("method") != "residual"
    result = read_evaluation(folder.evaluation) if folder.evaluation.exists() else None
    return vars(finished) | {
        "cloned": folder.clone.exists(),
        "findings": read_document(audit, "audit", Audit) if video and audit.is_file() else None,
        "validation": read_latent_audit(audited) if not video and audit.is_file() else None,
        "worst_cases": _worst_cases(audited) if finished.audit == "failed" else [],
        "changes": residual_facts(folder.train.policy),
        "result": result,
        "safety": safety_facts(result, training, rows, finished.training_budgets),
        "chart": success_chart(rows) if len(rows) > 1 else None,
        "clips": round_clips(folder, result, cameras, list(trials.values())),
    }


def _worst_cases(audit: Path) -> list[dict[str, str]]:
    videos = [path for path in sorted(audit.glob("videos/[0-9]*")) if path.suffix in MEDIA_TYPES]
    return [
        {
            "source": data_uri(path.read_bytes(), MEDIA_TYPES[path.suffix]),
            "poster": "",
            "caption": path.stem.partition("-")[2].replace("-", " ").capitalize(),
        }
        for path in videos[:MOST_WORST_CASES]
    ]
