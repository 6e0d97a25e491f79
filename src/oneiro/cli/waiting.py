"""What `improve` asks of a person, as text."""

from __future__ import annotations

import shlex
from typing import Any

from oneiro.core.records import from_plain
from oneiro.evaluation.rounds import Take, Waiting
from oneiro.pipeline.robot.commands import SESSION_STRATEGY, describe_take

SHOWN_TRIALS = 2


def describe_waiting(plain: dict[str, Any]) -> list[str]:
    waiting = from_plain(Waiting, plain, "the result")
    steps = [_recording(waiting, waiting.script)] if waiting.script else []
    if waiting.label:
        title = "Label every episode, or save a success.csv in its dataset's folder:"
        steps.append([title, *(f"  {shlex.join(command)}" for command in waiting.label)])
    steps.append(["Run this command again, with --resume."])
    lines = [f"Round {waiting.round} is waiting for its {waiting.stage}.", *waiting.causes]
    for number, (title, *details) in enumerate(steps, start=1):
        lines += ["", f"{number}. {title}", *(f"   {line}" for line in details)]
    return lines


def _recording(waiting: Waiting, script: str) -> list[str]:
    takes, episodes = waiting.record, sum(take.episodes for take in waiting.record)
    is_session = SESSION_STRATEGY in takes[0].command
    if waiting.stage == "trials":
        count = f"up to {episodes}" if is_session else episodes
        title = f"Record {count} trials. The policies take turns, and both play each scene."
        shown = takes[:SHOWN_TRIALS]
    else:
        title = (
            f"Record {episodes} episodes of the policy itself. A world learns from its failures."
        )
        shown = takes
    does = "plays them, and asks for each outcome" if is_session else "runs the commands in turn"
    lines = [f"{title} Keep every episode.", f"This {does}:", f"  sh {shlex.quote(script)}"]
    if not any(word.startswith("--robot.type=") for word in takes[0].command):
        lines.append(
            "Add your robot's --robot.type, --robot.port and --robot.cameras to it, or list them "
            "as `flags` under [robot] in the recipe."
        )
    if is_session:
        return [*lines, "It runs:", f"  {shlex.join(takes[0].command)}"]
    lines.append("They are:" if len(shown) == len(takes) else "The first are:")
    return lines + [line for take in shown for line in _command(take)]


def _command(take: Take) -> list[str]:
    return [f"  # {describe_take(take)}", f"  {shlex.join(take.command)}"]
