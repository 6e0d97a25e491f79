"""The `oneiro` command. A command's module is imported only when it runs."""

from __future__ import annotations

import importlib
import json
import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from oneiro import __version__
from oneiro.core.errors import OneiroError
from oneiro.core.interrupts import sigterm_as_interrupt
from oneiro.core.naming import naming
from oneiro.core.space import NO_ROOM

COMMANDS = {
    "demo": "Run the whole loop on the built-in scene",
    "setup": "Build the interpreter of Meta-World, LIBERO, RoboCasa or LIBERO-Safety",
    "collect": "Record real episodes as a LeRobot dataset",
    "label": "Mark each episode's outcome and violations, on a local page",
    "fit policy": "Clone a policy from episodes",
    "fit world": "Fit a video or a latent world model to episodes",
    "keyframes": "Mine the starts that imagination begins from",
    "audit": "Say whether a world model can be trusted",
    "train": "Improve a policy in imagination: a residual over it, or its own weights",
    "eval": "Measure a policy in real episodes, against a baseline",
    "schedule": "Say how many trials on a robot a gain needs, and in which order",
    "compare": "Give the verdict on two saved results or two labelled datasets",
    "improve": "Collect, refit, train and measure in rounds, and keep only a proven policy",
    "report": "Write a run's HTML report, or serve a live dashboard",
    "imagine": "Play actions in a world model",
    "distill": "Make a faster world model, with a fidelity report",
    "bench world": "Time imagination at any size",
    "bench train": "Time a whole training iteration at any size",
    "export": "Write a trained policy as one self-contained folder",
    "serve env": "Serve an environment to RPent's clients and to eval and collect",
    "serve policy": "Serve a policy to openpi's and RPent's clients",
    "check policy": "Test that a plug-in policy keeps to the interface",
    "inspect": "Say what a dataset, policy, world or run is, and check it",
}
GROUPS = {name.split()[0] for name in COMMANDS if " " in name}
INTERRUPTED, TERMINATED = 130, 143
RESUMING = "Where a command has --resume, that continues it."


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        with sigterm_as_interrupt() as terminated, _flushing_stdout():
            print(_output_of(words))
    except OneiroError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # As when the output goes to `head`.
        return 1
    except BrokenExecutor:
        loss = "A worker process ended unexpectedly. Use fewer --workers if memory ran out."
        print(f"error: {loss} {RESUMING}", file=sys.stderr)
        return 1
    except OSError as error:
        print(f"error: {_explained(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"Interrupted. {RESUMING}", file=sys.stderr)
        return TERMINATED if terminated.is_set() else INTERRUPTED
    return 0


def _output_of(words: list[str]) -> str:
    unspecific = words[1:] if words and words[0] in GROUPS else words
    if not words or unspecific in (["-h"], ["--help"]):
        return _overview()
    if words == ["--version"]:
        return f"oneiro {__version__}"
    module, args, result = execute(words)
    return json.dumps(result) if args.json else str(module.summarise(result))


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


def execute(words: list[str], **inherited: Any) -> tuple[ModuleType, Any, dict[str, Any]]:
    """Parse and run one command line. `inherited` replaces options that the command has."""
    from dataclasses import replace

    import tyro

    from oneiro.api.claims import claimed
    from oneiro.api.options import early_flags
    from oneiro.policies.plugins.naming import naming_plugins
    from oneiro.policies.residual.naming import naming_base

    with naming(words):
        name, module, flags = find_command(words)

    def parse(default: Any) -> Any:
        about = f"{COMMANDS[name]}."
        return tyro.cli(
            module.Args, args=flags, prog=f"oneiro {name}", description=about, default=default
        )

    with naming_plugins(flags, early_flags(flags).plugin if hasattr(module, "defaults") else None):
        own = module.defaults(flags) if hasattr(module, "defaults") else tyro.MISSING_NONPROP
    args = parse(own)
    if hasattr(module, "defaults_under"):  # A recipe without a flag is found only by parsing.
        with naming(words):
            args = parse(module.defaults_under(args))
    args = replace(args, **{key: value for key, value in inherited.items() if hasattr(args, key)})
    with (
        naming_plugins(flags, getattr(args, "plugin", None)),
        naming_base(getattr(args, "base", None)),
        claimed(getattr(args, "out", None)),
    ):
        return module, args, module.run(args)


def find_command(words: list[str]) -> tuple[str, ModuleType, list[str]]:
    """Its name, its module and its flags. Those may choose a variant, which has other flags."""
    name = next((name for name in COMMANDS if words[: len(name.split())] == name.split()), None)
    if name is None:
        given = " ".join(words[: 2 if words[0] in GROUPS else 1])
        raise OneiroError(f"'{given}' is not a command. Choose from: {', '.join(COMMANDS)}.")
    module = importlib.import_module(f"oneiro.cli.{name.replace(' ', '_')}")
    flags = words[len(name.split()) :]
    variant = module.variant(flags) if hasattr(module, "variant") else None
    return name, variant or module, flags


def _explained(error: OSError) -> str:
    if error.errno not in NO_ROOM:
        return f"{error}. Check the path, its permissions and free space."
    return (
        f"There is no room to write {error.filename or 'the output'} ({error.strerror}). "
        f"Free some space, and run it again. {RESUMING}"
    )


def _overview() -> str:
    rows = "\n".join(f"  {name:<13}{purpose}" for name, purpose in COMMANDS.items())
    return (
        "usage: oneiro COMMAND [OPTIONS]\n\n"
        "Improve a robot policy inside a learned world model, and measure whether it worked.\n\n"
        f"{rows}\n\n`oneiro COMMAND --help` lists a command's options."
    )
