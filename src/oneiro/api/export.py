"""`oneiro.export`"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from tyro.conf import Positional

from oneiro.api.arguments import PathLike
from oneiro.api.calls import command
from oneiro.api.options import Plugging, Writing
from oneiro.api.results import ExportResult
from oneiro.api.terminal import Terminal


@dataclass(frozen=True, kw_only=True)
class ExportOptions(Writing, Plugging):
    run: Positional[Path]
    """A run, or one of its checkpoints."""
    out: Path
    """The policy's folder."""
    precision: Literal["auto", "same", "fp32"] = "auto"
    """The precision of the tensors that changed. `auto` is the same as before, unless that would
    round much of the change away."""
    evaluation: Path | None = None
    """A result of `eval` or `compare` for the model card, beside those that the run holds."""


def export(run: PathLike, *, out: PathLike, **options: Any) -> ExportResult:
    """Write the policy of `run` to `out`, as one self-contained folder with a model card.

    `options` are the flags of `oneiro export`, such as `precision` and `base`.
    """
    from oneiro.pipeline.exporting import export as write

    with command(ExportOptions, options | {"run": run, "out": out}) as (args, _):
        return ExportResult(
            write(args.run, args.out, args.precision, args.overwrite, Terminal(), args.evaluation)
        )
