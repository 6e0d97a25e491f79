"""`oneiro keyframes`"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tyro.conf import Positional

from oneiro.api.options import Parallel, Writing, settings_in
from oneiro.api.terminal import Terminal
from oneiro.data.settings import KeyframeSettings


@dataclass(frozen=True, kw_only=True)
class Args(Writing, Parallel, KeyframeSettings):
    datasets: Positional[tuple[Path, ...]]
    """LeRobot datasets, best those of the policy to be trained."""
    out: Path
    """The folder of initial states. `train` looks in WORLD/starts by default."""
    world: Path | None = None
    """The world model whose frame stride, frame size and kinds of action to use; by default the one
    whose folder holds --out, if any."""


def run(args: Args) -> dict[str, Any]:
    from oneiro.data.keyframes import mine_starts

    moments = mine_starts(
        args.datasets,
        settings_in(args, KeyframeSettings),
        args.out,
        workers=args.worker_count,
        overwrite=args.overwrite,
        monitor=Terminal(),
        world=args.world,
    )
    kinds = Counter(moment.kind for moment in moments)
    return {"folder": str(args.out), "starts": len(moments), "kinds": dict(sorted(kinds.items()))}


def summarise(result: dict[str, Any]) -> str:
    kinds = ", ".join(f"{count} {kind}" for kind, count in result["kinds"].items())
    return f"{result['folder']} holds {result['starts']} starts: {kinds}."
