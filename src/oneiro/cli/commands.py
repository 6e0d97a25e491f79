"""The commands. Each has a module of its name, which is imported only when it is needed.

That module has:

- `Args`, a dataclass of its flags.
- `FUNCTION`, a function that takes the flags as keywords, as the Python API does. Or `run(args)`.
- `summarise`, which puts a result into words.

It may also have:

- `SETTINGS`, further dataclasses of flags, under their headings.
- `TABLES`, dataclasses whose flags have a prefix, as in `--eval.episodes`.
- `ESSENTIAL`, the flags that `--help` shows. Without it, `--help` shows them all.
- `SHORT_HELP`, what `--help` says of a flag in place of its docstring's first sentence.
- `NOTES`, the last lines of `--help-all`.
"""

from __future__ import annotations

import importlib
from types import ModuleType

from oneiro.core.errors import OneiroError

COMMANDS = {
    "demo": "Run the whole loop on the built-in scene",
    "setup": "Build the interpreter of Meta-World, LIBERO, RoboCasa or LIBERO-Safety",
    "collect": "Record real episodes as a LeRobot dataset",
    "label": "Mark each episode's outcome and violations, on a local page",
    "fit policy": "Fit a policy to episodes by behaviour cloning",
    "fit world": "Fit a video or a latent world model to episodes",
    "keyframes": "Mine the initial states of imagined episodes",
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


def find_command(words: list[str]) -> tuple[str, ModuleType, list[str]]:
    """Its name, its module and its flags."""
    name = next((name for name in COMMANDS if words[: len(name.split())] == name.split()), None)
    if name is None:
        given = " ".join(words[: 2 if words[0] in GROUPS else 1])
        raise OneiroError(f"'{given}' is not a command. Choose from: {', '.join(COMMANDS)}.")
    module = importlib.import_module(f"oneiro.cli.{name.replace(' ', '_')}")
    return name, module, words[len(name.split()) :]


def overview() -> str:
    rows = "\n".join(f"  {name:<13}{purpose}" for name, purpose in COMMANDS.items())
    return (
        "usage: oneiro COMMAND [OPTIONS]\n\n"
        "Improve a robot policy inside a learned world model, and measure whether it worked.\n\n"
        f"{rows}\n\n`oneiro COMMAND --help` lists a command's options.\n"
        'For tab completion, put `eval "$(oneiro --completion bash)"` in ~/.bashrc.'
    )
