"""`oneiro collect`"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tyro.conf import Positional

from oneiro.api.options import OnDevice, Parallel, Resumable, settings_in
from oneiro.api.terminal import Terminal
from oneiro.envs.options import SimulatorOptions
from oneiro.rollout.settings import CollectSettings


@dataclass(frozen=True, kw_only=True)
class Args(Resumable, OnDevice, Parallel, SimulatorOptions, CollectSettings):
    env: Positional[str]
    """The real environment: tabletop, metaworld/TASK, libero/SUITE[/TASK], robocasa/TASK,
    libero-safety/SUITE/LEVEL[/TASK], a Gymnasium id, module:factory or a server's URL."""
    out: Path
    """The dataset's folder."""


def run(args: Args) -> dict[str, Any]:
    from oneiro.envs.registry import find_env
    from oneiro.episodes.summary import summarise_dataset
    from oneiro.rollout.collect import collect

    dataset = collect(
        find_env(args.env, settings_in(args, SimulatorOptions)),
        settings_in(args, CollectSettings),
        args.out,
        workers=args.worker_count,
        device=args.device,
        monitor=Terminal(),
        **args.on_existing,
    )
    return {"dataset": str(args.out)} | summarise_dataset(
        dataset, decode=False, workers=args.worker_count
    )


def summarise(result: dict[str, Any]) -> str:
    unsafe = "" if result["unsafe"] is None else " and {unsafe:.0%} were unsafe"
    return (
        "{dataset} holds {episodes} episodes ({replays} of them replays) and {frames} frames. "
        "Measured: {success:.0%} succeeded" + unsafe + "."
    ).format(**result)
