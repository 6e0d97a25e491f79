"""What came of `improve`, and what it asks of a person, as text."""

from __future__ import annotations

import shlex
from typing import Any

from oneiro.cli.scores import describe_scores
from oneiro.core.records import from_plain
from oneiro.evaluation.comparison.safety import explain_budget, unmeasured_budget
from oneiro.evaluation.results import BudgetCheck
from oneiro.evaluation.rounds import Waiting
from oneiro.pipeline.robot.commands import SESSION_STRATEGY, describe_request

SHOWN_TRIALS = 2


def describe_rounds(result: dict[str, Any]) -> str:
    lines = [line for record in result["rounds"] for line in _describe_round(record)]
    if result.get("waiting"):
        if lines:
            lines.append("")
        waiting = from_plain(Waiting, result["waiting"], "the result")
        return "\n".join(lines + _describe_waiting(waiting))
    if final := result.get("final"):
        lines += [
            "",
            "On held-out scenes that were not used for selection:",
            describe_scores(final),
        ]
    if result["promoted"]:
        outcome = "The proven policy is {policy}."
    else:
        outcome = "Nothing was shown to be better, so keep {policy}."
    closing = " It took {real_episodes:,} of {budget:,} real episodes. Open {report} in a browser."
    lines += ["", (outcome + closing).format(**result)]
    return "\n".join(lines + _describe_budgets(result["safety_budgets"]))


def _describe_budgets(checks: dict[str, Any]) -> list[str]:
    return [
        explain_budget(channel, from_plain(BudgetCheck, check, "the result"))
        if check
        else unmeasured_budget(channel)
        for channel, check in checks.items()
    ]


def _describe_round(record: dict[str, Any]) -> list[str]:
    head = f"Round {record['number']}: {'promoted' if record['promoted'] else 'not promoted'}."
    if exploring := record.get("exploring"):
        head += " Measured {success:.1%} in {episodes} exploring episodes.".format(**exploring)
    if after := record["measured"]:
        before = record["measured_before"]
        head += (
            f" Measured {before['success']:.1%} before and {after['success']:.1%} after, "
            f"over {after['episodes']} episodes."
        )
        if after["unsafe"] is not None:
            head += f" Unsafe: {before['unsafe']:.1%} before and {after['unsafe']:.1%} after."
    if imagined := record["imagined"]:
        head += " Imagined {success:.1%}, over {episodes} episodes.".format(**imagined)
    warnings = (f"warning: {text}" for text in record["warnings"])
    details = record["reason"], *_describe_budgets(record["safety_budgets"]), *warnings
    return [head, *(f"  {line}" for line in details)]


def _describe_waiting(waiting: Waiting) -> list[str]:
    steps = [_recording_step(waiting, waiting.script)] if waiting.script else []
    if waiting.label:
        title = "Label every episode, or save a success.csv in its dataset's folder:"
        steps.append([title, *(f"  {shlex.join(command)}" for command in waiting.label)])
    steps.append(["Run this command again, with --resume."])
    lines = [f"Round {waiting.round} is waiting for its {waiting.stage}.", *waiting.causes]
    for number, (title, *details) in enumerate(steps, start=1):
        lines += ["", f"{number}. {title}", *(f"   {line}" for line in details)]
    return lines


def _recording_step(waiting: Waiting, script: str) -> list[str]:
    """Its title, and then its details."""
    requests, episodes = waiting.record, sum(request.episodes for request in waiting.record)
    is_session = SESSION_STRATEGY in requests[0].command
    if waiting.stage == "trials":
        count = f"up to {episodes}" if is_session else episodes
        title = f"Record {count} trials. The policies take turns, and both play each scene."
        shown = requests[:SHOWN_TRIALS]
    else:
        title = (
            f"Record {episodes} episodes of the policy itself. A world learns from its failures."
        )
        shown = requests
    does = "plays them, and asks for each outcome" if is_session else "runs the commands in turn"
    lines = [f"{title} Keep every episode.", f"This {does}:", f"  sh {shlex.quote(script)}"]
    if not any(word.startswith("--robot.type=") for word in requests[0].command):
        lines.append(
            "Add your robot's --robot.type, --robot.port and --robot.cameras to it, or list them "
            "as `flags` under [robot] in the recipe."
        )
    if is_session:
        return [*lines, "It runs:", f"  {shlex.join(requests[0].command)}"]
    lines.append("They are:" if len(shown) == len(requests) else "The first are:")
    for request in shown:
        lines += [f"  # {describe_request(request)}", f"  {shlex.join(request.command)}"]
    return lines
