"""`oneiro.collect`"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tyro.conf import Positional

from oneiro.api.arguments import PathLike
from oneiro.api.calls import command
from oneiro.api.options import OnDevice, Parallel, Resumable, settings_in
from oneiro.api.results import CollectResult
from oneiro.api.terminal import Terminal
from oneiro.envs.options import SimulatorOptions
from oneiro.rollout.settings import CollectSettings


@dataclass(frozen=True, kw_only=True)
class CollectOptions(Resumable, OnDevice, Parallel, SimulatorOptions, CollectSettings):
    env: Positional[str]
    """The real environment: tabletop, metaworld/TASK, libero/SUITE[/TASK], robocasa/TASK,
    libero-safety/SUITE/LEVEL[/TASK], a Gymnasium id, module:factory or a server's URL."""
    out: Path
    """The dataset's folder."""


def collect(env: str, *, policy: PathLike, out: PathLike, **options: Any) -> CollectResult:
    """Record real episodes of `policy` in `env`, as a LeRobot dataset in `out`.

    `options` are the flags of `oneiro collect`, such as `episodes`, `noise`, `seed` and `resume`.
    """
    from oneiro.data.summary import summarise_dataset
    from oneiro.envs.registry import find_env
    from oneiro.rollout.collect import collect as record

    with command(CollectOptions, options | {"env": env, "policy": policy, "out": out}) as (args, _):
        dataset = record(
            find_env(args.env, settings_in(args, SimulatorOptions)),
            settings_in(args, CollectSettings),
            args.out,
            workers=args.worker_count,
            device=args.device,
            monitor=Terminal(),
            **args.on_existing,
        )
        summary = summarise_dataset(dataset, decode=False, workers=args.worker_count)
    return CollectResult({"dataset": str(args.out)} | summary)
