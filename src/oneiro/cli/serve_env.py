"""`oneiro serve env`"""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from tyro.conf import Positional

from oneiro.api.options import settings_in
from oneiro.api.terminal import Terminal
from oneiro.cli.flags import Printing
from oneiro.cli.serving import run_server
from oneiro.core.progress import publishing_progress
from oneiro.envs.options import SimulatorOptions
from oneiro.serving.settings import EnvServerSettings


@dataclass(frozen=True, kw_only=True)
class Args(Printing, SimulatorOptions, EnvServerSettings):
    env: Positional[str]
    """The real environment, named as for `eval`."""


ESSENTIAL = "host", "port", "max_sessions", "seed", "records"


def run(args: Args) -> dict[str, Any]:
    from oneiro.envs.registry import find_env
    from oneiro.serving.access import Address
    from oneiro.serving.env.server import env_server
    from oneiro.serving.heap import share_one_heap

    share_one_heap()
    settings = settings_in(args, EnvServerSettings)
    Address(settings.host, settings.port)  # A missing token is refused before anything is made.
    kind = find_env(args.env, settings_in(args, SimulatorOptions))
    # Not a claim, since several servers may share a folder of records.
    with publishing_progress(args.records) if args.records else nullcontext():
        return run_server(env_server(kind, settings, Terminal()), args.json) | {"env": kind.name}


def summarise(result: dict[str, Any]) -> str:
    return "Stopped serving {env}.".format(**result)
