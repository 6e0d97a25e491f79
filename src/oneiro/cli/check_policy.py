"""`oneiro check policy`"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tyro.conf import Positional

from oneiro.api.options import OnDevice
from oneiro.core.vla import NO_OPTIONS, VlaOptions


@dataclass(frozen=True, kw_only=True)
class Args(OnDevice):
    policy: Positional[Path]
    """A plug-in's module:factory, or its folder."""
    env: str | None = None
    """The environment whose observations it is tried on; tabletop by default."""
    dataset: Path | None = None
    """A dataset to take them from instead."""
    vla: VlaOptions = NO_OPTIONS


ESSENTIAL = "env", "dataset", "plugin", "device"


def run(args: Args) -> dict[str, Any]:
    from oneiro.backend.device import pick_device
    from oneiro.workflows.checking import check_policy

    return check_policy(args.policy, args.env, args.dataset, args.vla, pick_device(args.device))


def summarise(result: dict[str, Any]) -> str:
    lines = [f"{outcome:<9}{name}" for name, outcome in result["checks"].items()]
    closing = (
        "{policy} keeps to the interface on {source}. Training would change "
        "{trained_parameters:,} of its {parameters:,} weights."
    )
    return "\n".join([*lines, closing.format(**result)])
