"""Gathering a run's facts, and writing them as one self-contained page."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from oneiro.core.errors import OneiroError
from oneiro.core.files import fingerprint
from oneiro.core.records import from_plain
from oneiro.data.identity import seeds_of
from oneiro.evaluation.comparison.verdict import (
    explain,
    safely_better,
    safety_warning,
    task_warnings,
)
from oneiro.evaluation.real.evaluate import recordings_folder
from oneiro.evaluation.results import RESULT_FILE, WORRYING_GAP, Evaluation, read_evaluation
from oneiro.policies.folders import own_config
from oneiro.report.chart import success_chart
from oneiro.report.clips import Clip, before_and_after, real_and_imagined, violation_clips
from oneiro.report.legend import legend_facts, logged_channels, stored_instructions
from oneiro.report.rendering import flattened, write_page
from oneiro.report.sections import residual_facts, safety_facts
from oneiro.runs.folder import RunFolder, RunRecord
from oneiro.world_model.video.config import SuccessRule
from oneiro.world_model.video.loading import read_world_config


def write_report(run: RunFolder, evaluation: Path | None = None, device: str = "auto") -> Path:
    record, rows = run.read(), run.read_metrics()
    results = _by_strength(run, record)
    folder = evaluation or next(iter(results), None)
    result = read_evaluation(folder) if folder else None
    if folder and folder.is_file():
        folder = folder.parent
    replays, replay_problem, held_out = _world_section(run, record, folder, device)
    training = [row for row in rows if "imagined/return" in row]
    cameras = config.spec.cameras if (config := own_config(run.policy)) else None
    return write_page(
        run.report,
        "page.html",
        verdict=result.verdict if result and result.verdict else "unproven",
        record=record,
        settings=flattened(record.settings),
        result=result,
        about=_about(run, record, folder, result, rows),
        evaluations={place.name: saved for place, saved in results.items()},
        evidence=explain(result.comparison) if result and result.comparison else "",
        warnings=_warnings(run, record, result),
        gap=_gap(rows, result),
        safety=safety_facts(result, record.settings, rows),
        violation_clips=violation_clips(folder, result) if folder and result else [],
        advice=_advice(result),
        totals=_totals(training),
        chart=success_chart(rows) if len(rows) > 1 else None,
        changes=residual_facts(run.policy),
        has_measured_curve=any("measured/success" in row for row in rows),
        before_after=before_and_after(folder, cameras) if folder else [],
        replays=replays,
        replay_problem=replay_problem,
        held_out=held_out,
    )


def _about(
    run: RunFolder,
    record: RunRecord,
    evaluation: Path | None,
    result: Evaluation | None,
    rows: list[dict[str, Any]],
) -> dict[str, Any]:
    films = [recordings_folder(evaluation, "policy")] if evaluation else []
    world, residual = run.path / record.settings["world"], record.is_residual
    env = record.settings.get("eval", {}).get("env")
    instructions = stored_instructions(films, world, residual)
    return legend_facts(env, result, instructions, logged_channels(rows), residual=residual)


def _by_strength(run: RunFolder, record: RunRecord) -> dict[Path, Evaluation]:
    """The results for the policy that the run holds now, the strongest evidence first.

    Its outcome has no say in that, or the luckiest result would lead.
    """
    current, config = fingerprint(run.policy), own_config(run.policy)
    seen = seeds_of(config.seen_scenes if config else ())
    results = {folder: read_evaluation(folder) for folder in run.saved_evaluations()}

    def strength(folder: Path) -> tuple[object, ...]:
        result = results[folder]
        baseline = result.baseline
        return (
            result.verdict is not None,
            bool(baseline and baseline.fingerprint == record.fingerprints.get("policy")),
            str(result.protocol.seed) not in seen,
            len(set(result.clusters)) if result.clusters else result.episodes,
            (folder / RESULT_FILE).stat().st_mtime,
            folder.name,
        )

    own = (folder for folder, result in results.items() if result.fingerprint == current)
    return {folder: results[folder] for folder in sorted(own, key=strength, reverse=True)}


def _warnings(run: RunFolder, record: RunRecord, result: Evaluation | None) -> list[str]:
    if result is None:
        return []
    warnings = list(result.warnings)
    if result.fingerprint != fingerprint(run.policy):
        warnings.append(f"This result is for {result.policy}, not for the run's final policy.")
    if result.baseline and result.baseline.fingerprint != record.fingerprints.get("policy"):
        warnings.append(
            f"The baseline, {result.baseline.policy}, is not the policy that this run began with."
        )
    return warnings


def _advice(result: Evaluation | None) -> str:
    """The verdict is about success alone, which is not all that decides."""
    if result is None or result.verdict is None:
        return ""
    if safely_better(result):
        return "It is measurably safer, and its safe success is better."
    if result.verdict != "better":
        return "Keep the baseline."
    if safety_warning(result):
        return "But it is measurably less safe."
    return "But it is measurably worse at a task." if task_warnings(result) else ""


def _gap(rows: list[dict[str, Any]], result: Evaluation | None) -> dict[str, Any] | None:
    """The last imagined score, beside the best measurement of the same policy."""
    if not rows or "imagined/success" not in rows[-1]:
        return None
    imagined = rows[-1]["imagined/success"]
    measured = result.success if result else rows[-1].get("measured/success")
    return {
        "imagined": imagined,
        "episodes": rows[-1]["imagined/episodes"],
        "measured": measured,
        "worrying": measured is not None and imagined - measured > WORRYING_GAP,
    }


def _totals(training: list[dict[str, Any]]) -> dict[str, float] | None:
    if not training:
        return None
    frames = sum(row["imagined/frames"] for row in training)
    return {
        "iterations": training[-1]["iteration"],
        "seconds": training[-1]["time/total"],
        "rollouts": sum(row["imagined/rollouts"] for row in training),
        "frames_per_second": frames / sum(row["time/rollout"] for row in training),
    }


def _world_section(
    run: RunFolder, record: RunRecord, evaluation: Path | None, device: str
) -> tuple[list[Clip], str, dict[str, Any] | None]:
    """Its videos, why any are missing, and its held-out check. Only this needs the world model."""
    if record.is_residual:
        return [], "", None
    world = run.path / record.settings["world"]
    try:
        held_out = read_world_config(world).fit.get("held_out")
        if fingerprint(world) != record.fingerprints["world"]:
            return [], f"The world at {world} has changed since this run.", None
        rule = from_plain(SuccessRule, record.settings["success"], run.path)
        clips = real_and_imagined(evaluation, world, rule, record, device) if evaluation else []
        return clips, "", held_out
    except OneiroError as error:
        return [], str(error), None
