"""`oneiro inspect`"""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tyro.conf import FlagCreatePairsOff, Positional

from oneiro.api.options import Parallel, Plugging
from oneiro.api.terminal import Terminal
from oneiro.core.vla import NO_OPTIONS, VlaOptions


@dataclass(frozen=True, kw_only=True)
class Args(Parallel, Plugging):
    path: Positional[Path]
    """A dataset, policy, world model, run or folder of initial states."""
    checksums: FlagCreatePairsOff[bool] = False
    """Read all of CodeWorld-Safe's keyframes, and compare them with their SHA256SUMS."""
    vla: VlaOptions = NO_OPTIONS


ESSENTIAL = "checksums", "plugin", "base"


def run(args: Args) -> dict[str, Any]:
    from oneiro.workflows.inspection import inspect

    return inspect(args.path, args.worker_count, Terminal(), args.vla, args.checksums)


def summarise(result: dict[str, Any]) -> str:
    def show(name: str, value: Any) -> str:
        if name in ("success", "unsafe"):
            return f"{value:.1%} (measured)"
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    apart = "warnings", "proposed", "proposed_flags"
    known = {n: value for n, value in result.items() if value is not None and n not in apart}
    lines = [f"{name.replace('_', ' '):<20}{show(name, value)}" for name, value in known.items()]
    if flags := result.get("proposed_flags"):
        lines += ["Proposed for `oneiro fit world`:", f"    {flags}"]
        if "chunk" in result["proposed"]:
            lines.append("Have the robot run as many actions from each call: n_action_steps.")
    closing = [f"warning: {text}" for text in result.get("warnings", ())]
    if result.get("checksums") == "not checked":
        closing.append("No fault was found. Pass --checksums to read the keyframes' pictures too.")
    return "\n".join(lines + (closing or ["Everything was read without a fault."]))
