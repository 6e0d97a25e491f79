"""`oneiro schedule`"""

from __future__ import annotations

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oneiro.api.options import Writing, settings_in
from oneiro.cli.scores import columns
from oneiro.core.files import write_document
from oneiro.core.records import to_plain
from oneiro.evaluation.comparison.schedule import ScheduleSettings, mean_scenes, plan_schedule
from oneiro.evaluation.comparison.sequential import stopping_points
from oneiro.runs.resume import check_output_file


@dataclass(frozen=True, kw_only=True)
class Args(Writing, ScheduleSettings):
    out: Path | None = None
    """A JSON file, by which `compare --schedule` pairs the episodes."""


def run(args: Args) -> dict[str, Any]:
    schedule = plan_schedule(settings_in(args, ScheduleSettings))
    if args.out:
        check_output_file(args.out, args.overwrite)
        write_document(args.out, "schedule", schedule, recorded=False)
    derived = {
        "fewest_scenes": min(stopping_points(schedule), default=schedule.scenes),
        "mean_scenes": mean_scenes(schedule, schedule.gain),
        "mean_scenes_if_equal": mean_scenes(schedule, 0.0),
        "trials": schedule.trials,
        "saved_to": args.out,
    }
    return to_plain(schedule) | to_plain(derived)


def summarise(result: dict[str, Any]) -> str:
    rows = [("trial", "scene", "policy", "task" if result["tasks"] else "")]
    for number, trial in enumerate(result["trials"], start=1):
        rows.append((str(number), str(trial["scene"]), trial["policy"], trial["task"] or ""))
    before, saved = result["success"], result["saved_to"]
    return "\n".join(
        [
            *columns(rows),
            "",
            f"{result['scenes']} scenes make {len(result['trials'])} trials. If success really "
            f"rises from {before:.0%} to {before + result['gain']:.0%}, they give the verdict "
            f"`better` with a chance of {result['power']:.0%}.",
            *_early_stop(result),
            "Lay each scene out afresh, and as alike as you can for its two trials. Record each "
            "policy into a dataset of its own, so that episode N is scene N, and keep every trial.",
            f"Label both, and run `oneiro compare BASELINE NEW --schedule {shlex.quote(saved)}`."
            if saved
            else "Save this with --out, so that `oneiro compare --schedule` can pair the episodes.",
        ]
    )


def _early_stop(result: dict[str, Any]) -> list[str]:
    if result["fewest_scenes"] == result["scenes"]:
        return []
    when = "each round of the tasks" if len(result["tasks"]) > 1 else "each scene"
    return [
        f"That is the most. They take {result['mean_scenes']:.0f} scenes on average with that "
        f"gain, and {result['mean_scenes_if_equal']:.0f} with none. Once {result['fewest_scenes']} "
        f"are recorded you may compare after {when}, which gives the verdict or says to go on."
    ]
