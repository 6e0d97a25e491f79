"""`oneiro setup`"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tyro.conf import Positional

from oneiro.api.options import Writing
from oneiro.api.terminal import Terminal
from oneiro.core.records import to_plain

EXAMPLES = {
    "metaworld": "metaworld/box-close --policy expert",
    "libero": "libero/spatial --policy expert",
    "robocasa": "robocasa/atomic_seen --policy POLICY",
    "libero-safety": "libero-safety/obstacle_avoidance/0 --policy POLICY",
}


@dataclass(frozen=True, kw_only=True)
class Args(Writing):
    simulator: Positional[Literal["metaworld", "libero", "robocasa", "libero-safety"]]
    """The simulator to install into $ONEIRO_HOME, which is ~/.cache/oneiro by default."""
    assets: Path | None = None
    """A copy of its meshes and textures, to be used where it lies. By default they are downloaded
    from their makers."""
    python: Path | None = None
    """The Python to build from; by default this one. RoboCasa and LIBERO-Safety need 3.11 or
    3.12."""
    cuda_device: int | None = None
    """Render the test frame on this GPU."""


def run(args: Args) -> dict[str, Any]:
    from oneiro.workflows.setup import set_up

    proof = set_up(
        args.simulator, args.assets, args.python, args.cuda_device, args.overwrite, Terminal()
    )
    return to_plain(proof)


def summarise(result: dict[str, Any]) -> str:
    return (
        "{simulator} runs in {python}.\nIts first frame of {env} is in {frame}.\n"
        "Next: oneiro eval {example} --episodes 10"
    ).format(**result, example=EXAMPLES[result["simulator"]])
