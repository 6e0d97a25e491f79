"""Whether a folder is being written, is finished, or has stopped short."""

from __future__ import annotations

import time
from pathlib import Path
from typing import Any

from oneiro.core.progress import Snapshot, read_progress
from oneiro.core.records import to_plain
from oneiro.data.steps.folder import EPISODE_FILE, RECORDS_FILE, STEPS_FILE
from oneiro.evaluation.results import RESULT_FILE
from oneiro.report.dashboard.watched import Watched, changed
from oneiro.runs.folder import RUN_FILE, RunFolder

# A writer on another machine shows only in what it writes. It counts as running for this long.
SECONDS_OF_SILENCE = 120
# Several episodes are played at once, so the latest step may be an earlier one's.
LATEST_EPISODES = 64


def status(watched: Watched, watching_since: float) -> dict[str, Any]:
    snapshot, alive = _writer(watched)
    broke_off = snapshot.written if snapshot and snapshot.has_begun else 0.0
    in_files = _last_write(watched)
    wrote = max(in_files, broke_off)
    waiting = watched.improve.read_waiting()
    grows = snapshot is None and in_files > max(watching_since, time.time() - SECONDS_OF_SILENCE)
    if alive:
        state = "running"
    elif not in_files:
        state = "empty"
    elif _finished_at(watched) > broke_off:
        state = "finished"
    elif waiting and changed(watched.improve.waiting) > broke_off:
        state = "waiting"
    else:
        state = "running" if grows else "stopped"
    return {
        "state": state,
        "idle": max(0.0, time.time() - wrote) if wrote else None,
        "round": _round(watched),
        "waiting": waiting.causes if waiting and state == "waiting" else [],
        "progress": to_plain(snapshot) if state in ("running", "stopped") else None,
    }


def _writer(watched: Watched) -> tuple[Snapshot | None, bool]:
    """That of this folder, of an evaluation in it, or of a run that it is part of."""
    own = read_progress(watched.path)
    others = [*watched.evaluations().values()]
    if not _finished_at(watched):
        others += watched.path.parents
    for progress in (own, *map(read_progress, others)):
        if progress and progress[1]:
            return progress
    return own or (None, False)


def _finished_at(watched: Watched) -> float:
    """When the last thing that its command writes was written. 0 if that is not there."""
    run, improve = RunFolder(watched.path), watched.improve
    if improve.exists():
        settings = improve.read().settings
        rounds_left = len(improve.finished_rounds()) < settings.get("rounds", 1)
        final_left = settings.get("final") and improve.promoted() and not improve.final.exists()
        return 0.0 if rounds_left or final_left else changed(improve.report) or _last_write(watched)
    if run.exists():
        return max(changed(run.policy), changed(run.report)) if run.policy.exists() else 0.0
    return changed(watched.path / RESULT_FILE)


def _round(watched: Watched) -> dict[str, int] | None:
    if not watched.improve.exists():
        return None
    planned = watched.improve.read().settings.get("rounds", 1)
    return {"number": min(len(watched.improve.finished_rounds()) + 1, planned), "of": planned}


def _last_write(watched: Watched) -> float:
    """Of Oneiro's own files, since a person may keep others in the folder."""
    improve = watched.improve
    files: list[Path] = [improve.record, improve.waiting, *watched.results().values()]
    if improve.exists():
        files += [*improve.rounds.glob("*/*"), *improve.rounds.glob("*/episodes/meta")]
    for run in watched.trainings().values():
        files += [run.path / RUN_FILE, run.metrics, run.checkpoints, run.policy]
    for records in watched.records().values():
        files.append(records.path / RECORDS_FILE)
        for episode in map(records.episode, records.numbers()[-LATEST_EPISODES:]):
            files += [episode / EPISODE_FILE, episode / STEPS_FILE]
    return max(map(changed, files))
