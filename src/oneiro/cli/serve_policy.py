"""`oneiro serve policy`"""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from tyro.conf import Positional

from oneiro.api.options import OnDevice, settings_in
from oneiro.api.terminal import Terminal
from oneiro.cli.flags import Printing
from oneiro.cli.serving import run_server
from oneiro.core.errors import require_range
from oneiro.serving.settings import PolicyServerSettings


@dataclass(frozen=True, kw_only=True)
class Args(Printing, OnDevice, PolicyServerSettings):
    policy: Positional[str]
    """A policy's folder or Hugging Face id."""
    env: str | None = None
    """The environment of a maker's checkpoint, which does not name its robot; LIBERO by default."""
    cuda_device: int | None = None
    """Use only this GPU, by setting CUDA_VISIBLE_DEVICES."""


ESSENTIAL = "env", "host", "port", "max_batch", "plugin", "base", "device"


def run(args: Args) -> dict[str, Any]:
    from oneiro.serving.access import Address

    settings, monitor = settings_in(args, PolicyServerSettings), Terminal()
    Address(settings.host, settings.port)  # A missing token is refused before any weights load.
    require_range(args, "cuda_device", low=0, high=255)
    if args.cuda_device is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = str(args.cuda_device)
    from oneiro.serving.policy.served import open_served
    from oneiro.serving.policy.server import policy_server

    served = open_served(args.policy, args.env, args.device, settings.vla, monitor)
    return run_server(policy_server(served, settings, monitor), args.json) | {"policy": args.policy}


def summarise(result: dict[str, Any]) -> str:
    return "Stopped serving {policy}.".format(**result)
