"""Which instructions name one task."""

from __future__ import annotations

from collections.abc import Sequence

from oneiro.core.errors import OneiroError

# More instructions than this describe single episodes, and are not reported one by one.
MOST_TASKS = 200
WORDING_SEPARATOR = "|"


def task_key(instruction: str) -> str:
    """Equal for two ways of typing one instruction."""
    return " ".join(instruction.casefold().split()).rstrip(".! ")


def one_wording(instructions: Sequence[str], same_task: Sequence[str] = ()) -> list[str]:
    """Each as its task was first worded. Each of `same_task` joins wordings that differ."""
    names = {task_key(text): text for text in reversed(instructions)}
    for group in same_task:
        keys = [task_key(text) for text in group.split(WORDING_SEPARATOR)]
        if len(keys) < 2 or not set(keys) <= names.keys():
            known = "; ".join(f"{text:.100}" for text in sorted(names.values())[:20])
            raise OneiroError(
                f"same_task holds {group!r:.200}, but must join two or more of the episodes' "
                f"instructions with '{WORDING_SEPARATOR}'. They are: {known}."
            )
        joined, name = {names[key] for key in keys}, names[keys[0]]
        names = {key: name if text in joined else text for key, text in names.items()}
    return [names[task_key(text)] for text in instructions]
