"""`oneiro demo`"""

from __future__ import annotations

import shlex
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oneiro.api.options import OnDevice, Parallel, Resumable, settings_in
from oneiro.api.terminal import Terminal
from oneiro.cli.main import execute
from oneiro.cli.scores import describe_scores
from oneiro.workflows.demo import DemoSettings, run_demo
from oneiro.workflows.starter import Command


@dataclass(frozen=True, kw_only=True)
class Args(Resumable, OnDevice, Parallel, DemoSettings):
    out: Path = Path("runs/demo")
    """The folder for the baseline, the trained policy, the world model and report.html."""


ESSENTIAL = "out", "safe", "from_scratch", "seed", "resume", "overwrite", "device"


def command_runner(device: str, workers: int) -> Command:
    """Runs command lines in this process, showing each as a user would type it."""
    terminal = Terminal()

    def command(*words: object) -> dict[str, Any]:
        line, began = list(map(str, words)), time.monotonic()
        terminal.info(f"\n$ oneiro {shlex.join(line)}")
        module, _, result = execute(line, device=device, workers=workers)
        terminal.info(f"{module.summarise(result)} [{time.monotonic() - began:.0f} s]")
        return result

    return command


def run(args: Args) -> dict[str, Any]:
    from oneiro.backend.device import pick_device

    began, device = time.monotonic(), pick_device(args.device)
    if args.from_scratch and device.type == "cpu":
        length = "about three hours" if args.safe else "about an hour"
        Terminal().warn(f"Without a GPU this takes {length}. --resume continues it.")
    command = command_runner(args.device, args.worker_count)
    result = run_demo(command, settings_in(args, DemoSettings), args.out, **args.on_existing)
    return result | {"seconds": time.monotonic() - began}


def summarise(result: dict[str, Any]) -> str:
    closing = f"The demo took {result['seconds']:.0f} s. Open {result['report']} in a browser."
    return f"\n{describe_scores(result)}\n\n{closing}"
