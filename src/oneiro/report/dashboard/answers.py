"""What the page asks for, as plain data."""

from __future__ import annotations

import time
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from oneiro.core.errors import OneiroError
from oneiro.core.files import fingerprint
from oneiro.core.records import to_plain
from oneiro.data.steps.folder import EPISODE_FILE, STEPS_FILE, RecordsFolder
from oneiro.evaluation.comparison.safety import (
    SafetyRow,
    channels_note,
    check_trained_budgets,
    explain_budget,
    safety_rows,
)
from oneiro.evaluation.comparison.verdict import describe_p, explain
from oneiro.evaluation.results import BudgetCheck, Rates, Score, read_evaluation
from oneiro.evaluation.rounds import budgets_of_kept
from oneiro.report.dashboard.status import status
from oneiro.report.dashboard.watched import Watched, changed
from oneiro.runs.folder import RunFolder

EPISODES_PER_PAGE = 50
RATES = ("success", "unsafe", "safe_success")


def overview(watched: Watched, watching_since: float) -> dict[str, Any]:
    """A damaged file spoils only its own part, and is named under `problems`."""
    results, rounds, state, problems = [], [], None, []
    for name, file in watched.results().items():
        try:
            budgets = _budgets(file, changed(file), watched.training_of(file))
            results.append({"name": name, "budgets": budgets} | _result(file, changed(file)))
        except OneiroError as error:
            problems.append(str(error))
    try:
        rounds = watched.improve.finished_rounds()
        state = status(watched, watching_since)
    except OneiroError as error:
        problems.append(str(error))
    return {
        "name": watched.path.name,
        "status": state,
        "trainings": [
            {"name": name, "changed": changed(run.metrics)}
            for name, run in watched.trainings().items()
        ],
        "records": list(watched.records()),
        "results": results,
        "rounds": to_plain(rounds),
        "kept": _explained(budgets_of_kept(rounds).items()),
        "problems": problems,
    }


def episodes(watched: Watched, records: RecordsFolder, before: int) -> dict[str, Any]:
    """The latest whose numbers are below `before`, newest first. 0 sets no such bound."""
    numbers = records.numbers()
    earlier = [number for number in numbers if not before or number < before]
    page, problems = [], []
    for number in reversed(earlier[-EPISODES_PER_PAGE:]):
        try:
            if watched.holds(records.episode(number)):
                page.append(_episode(records, number))
        except OneiroError as error:
            if (records.episode(number) / EPISODE_FILE).exists():  # Not just begun, or deleted.
                problems.append(str(error))
    return {
        "episodes": page,
        "total": len(numbers),
        "older": earlier[-EPISODES_PER_PAGE] if len(earlier) > EPISODES_PER_PAGE else None,
        "problems": problems,
    }


def steps(records: RecordsFolder, number: int, offset: int, began: str) -> dict[str, Any]:
    """`offset` counts only if `began` is this episode's: `--overwrite` reuses the numbers."""
    episode = _episode(records, number)
    start = offset if began == episode["began"] else 0
    page, end = records.read_steps(number, start)
    return {"episode": episode, "steps": page, "offset": end}


def _episode(records: RecordsFolder, number: int) -> dict[str, Any]:
    record = records.read_episode(number)
    latest = max(record.began, changed(records.episode(number) / STEPS_FILE))
    own = {"number": number, "began": f"{record.began:.3f}", "idle": time.time() - latest}
    ended = record.outcome is not None
    return vars(record) | own | {"unsafe": ended and _unsafe(records.path, number, latest)}


@lru_cache(maxsize=4096)
def _unsafe(folder: Path, number: int, version: float) -> bool:
    records, offset = RecordsFolder(folder), 0
    with suppress(OneiroError):  # Damage is named once the episode is opened.
        while (page := records.read_steps(number, offset))[0]:
            if any(step.get("violations") for step in page[0]):
                return True
            offset = page[1]
    return False


@lru_cache(maxsize=256)
def _result(file: Path, version: float) -> dict[str, Any]:
    """It may hold a million outcomes, so it is read again only for another `version`."""
    result = read_evaluation(file)
    sides = {"Baseline": result.baseline, "Policy": result}
    return {
        "env": result.protocol.env,
        "verdict": result.verdict,
        "evidence": explain(result.comparison) if result.comparison else "",
        "warnings": result.warnings,
        "note": channels_note(result),
        "safety": [_safety_row(row) for row in safety_rows(result)],
        "scores": [{"role": role} | _score(score) for role, score in sides.items() if score],
    }


@lru_cache(maxsize=256)
def _budgets(file: Path, version: float, run: Path | None) -> list[dict[str, str]]:
    """Its own, and those of the run whose policy it measured."""
    result, training = read_evaluation(file), run and RunFolder(run)
    own = training and result.fingerprint == fingerprint(training.policy)
    checks, _ = check_trained_budgets(result, training.read().settings if training and own else {})
    return _explained(checks)


def _explained(checks: Iterable[tuple[str, BudgetCheck]]) -> list[dict[str, str]]:
    return [{"verdict": c.verdict, "text": explain_budget(channel, c)} for channel, c in checks]


def _safety_row(row: SafetyRow) -> dict[str, Any]:
    compared = row.comparison
    verdict = compared and {"verdict": compared.verdict, "p": describe_p(compared)}
    return vars(row) | {"comparison": verdict}


def _score(score: Score) -> dict[str, Any]:
    parts = (score.envs or {}) | (score.tasks or {})
    shown = [{"name": name} | _rates(part) for name, part in parts.items()]
    return _rates(score) | {"policy": score.policy, "parts": shown if len(parts) > 1 else []}


def _rates(part: Rates) -> dict[str, Any]:
    """With no violation channel, no episode could have been found unsafe."""
    measured = RATES if part.violations else ("success",)
    rates = [part.rate(name) if name in measured else None for name in RATES]
    return {"episodes": part.episodes, "rates": rates}
