"""`oneiro collect`"""

from __future__ import annotations

from typing import Any

from oneiro.api.collect import CollectOptions, collect

Args, FUNCTION = CollectOptions, collect
ESSENTIAL = "episodes", "noise", "seed", "cameras", "resume", "overwrite", "device"


def summarise(result: dict[str, Any]) -> str:
    unsafe = "" if result["unsafe"] is None else " and {unsafe:.0%} were unsafe"
    return (
        "{dataset} holds {episodes} episodes ({replays} of them replays) and {frames} frames. "
        "Measured: {success:.0%} succeeded" + unsafe + "."
    ).format(**result)
