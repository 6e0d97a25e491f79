"""`oneiro export`"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tyro.conf import Positional

from oneiro.api.options import Plugging, Writing
from oneiro.api.terminal import Terminal


@dataclass(frozen=True, kw_only=True)
class Args(Writing, Plugging):
    run: Positional[Path]
    """A run, or one of its checkpoints."""
    out: Path
    """The policy's folder."""
    precision: Literal["auto", "same", "fp32"] = "auto"
    """Of the tensors that changed. `auto` is the same as before, unless that would round much of
    the change away."""


def run(args: Args) -> dict[str, Any]:
    from oneiro.workflows.exporting import export

    return export(args.run, args.out, args.precision, args.overwrite, Terminal())


def summarise(result: dict[str, Any]) -> str:
    if "base" in result:
        return "Wrote {policy}: a residual, whose base policy is at `{base}`.".format(**result)
    return "Wrote {policy}: {architecture}, in the layout `{layout}`.".format(**result)
