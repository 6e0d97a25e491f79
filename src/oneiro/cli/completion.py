"""Shell completion. The shell asks `oneiro --complete WORDS`, and falls back on file names."""

from __future__ import annotations

import typing
from collections.abc import Sequence
from typing import Literal

from oneiro.cli.commands import COMMANDS, GROUPS, find_command
from oneiro.core.errors import OneiroError

BASH = """_oneiro() {
    COMPREPLY=($(oneiro --complete "${COMP_WORDS[@]:1:COMP_CWORD}" 2>/dev/null))
}
complete -o default -F _oneiro oneiro"""


def completion_script(words: Sequence[str]) -> str:
    if list(words) != ["bash"]:
        raise OneiroError("Completion is for bash. Run `oneiro --completion bash`.")
    return BASH


def completions(words: list[str]) -> list[str]:
    """For the last word, which may be empty."""
    *before, begun = words or [""]
    return [word for word in dict.fromkeys(_candidates(before, begun)) if word.startswith(begun)]


def _candidates(before: list[str], begun: str) -> list[str]:
    if not before or (len(before) == 1 and before[0] in GROUPS):
        names = [name.split() for name in COMMANDS]
        return [name[len(before)] for name in names if name[: len(before)] == before]
    from oneiro.cli.flags import accepted_flags

    module = find_command(before)[1]
    flags = [
        flag for flag in accepted_flags(module, [*before, begun]).values() if not flag.positional
    ]
    if begun.startswith("-"):
        return ["--help", "--help-all", *(word for flag in flags for word in flag.spellings)]
    hints = [flag.type for flag in flags if before[-1] in flag.spellings]
    return [
        str(choice)
        for hint in hints
        for member in (hint, *typing.get_args(hint))
        if typing.get_origin(member) is Literal
        for choice in typing.get_args(member)
    ]
