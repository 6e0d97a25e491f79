"""The `oneiro` command: parse the flags, call the command, and print its result."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from oneiro import __version__
from oneiro.api.failures import RESUMING, explained_failures
from oneiro.cli.commands import COMMANDS, GROUPS, find_command, overview
from oneiro.cli.completion import completion_script, completions
from oneiro.core.errors import OneiroError
from oneiro.core.interrupts import sigterm_as_interrupt

INTERRUPTED, TERMINATED = 130, 143
HELP = {"-h", "--help", "--help-all"}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        with sigterm_as_interrupt() as terminated, explained_failures(), _flushing_stdout():
            print(_output_of(words))
    except OneiroError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # As when the output goes to `head`.
        return 1
    except KeyboardInterrupt:
        print(f"Interrupted. {RESUMING}", file=sys.stderr)
        return TERMINATED if terminated.is_set() else INTERRUPTED
    return 0


def _output_of(words: list[str]) -> str:
    after_group = words[1:] if words and words[0] in GROUPS else words  # As in `oneiro fit --help`.
    if not words or (len(after_group) == 1 and after_group[0] in HELP):
        return overview()
    if words == ["--version"]:
        return f"oneiro {__version__}"
    if words[0] == "--completion":
        return completion_script(words[1:])
    if words[0] == "--complete":
        return "\n".join(completions(words[1:]))
    if HELP & set(words):
        from oneiro.cli.help import describe_command

        name, module, _ = find_command(words)
        return describe_command(name, COMMANDS[name], module, "--help-all" in words)
    module, flags, result = execute(words)
    return json.dumps(result) if flags.get("json") else module.summarise(result)


@contextmanager
def _flushing_stdout() -> Iterator[None]:
    """Left to Python's exit, a write that fails would be reported as a crash."""
    try:
        yield
    finally:
        try:
            print(end="", flush=True)
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # For what is unwritten.
            raise


def execute(
    words: list[str], **inherited: Any
) -> tuple[ModuleType, dict[str, Any], dict[str, Any]]:
    """Run one command line, and return its module, its flags and its result.

    `inherited` replaces options that the command has.
    """
    from oneiro.api.calls import command
    from oneiro.cli.flags import flags_of, parse_flags

    name, module, rest = find_command(words)
    flags = parse_flags(name, module, rest)
    own = {flag.key for flag in flags_of(module.Args)}
    given = flags | {key: value for key, value in inherited.items() if key in own}
    if "json" not in own:  # Only a server prints before it has a result.
        given.pop("json", None)
    if hasattr(module, "FUNCTION"):
        return module, flags, module.FUNCTION(**given).to_json()
    with command(module.Args, given) as (args, _):
        return module, flags, module.run(args)
