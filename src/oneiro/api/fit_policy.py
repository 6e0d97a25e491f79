"""`oneiro.fit_policy`"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tyro.conf import Positional

from oneiro.algorithms.fitting.settings import CloneSettings
from oneiro.api.arguments import PathLike, Several
from oneiro.api.calls import command, with_several
from oneiro.api.options import (
    OnDevice,
    Parallel,
    Resumable,
)
from oneiro.api.results import (
    FitPolicyResult,
)
from oneiro.api.terminal import Terminal
from oneiro.config.recipes import architecture_defaults
from oneiro.config.resolve import Table, resolve_settings
from oneiro.core.hub import local_folder
from oneiro.policies.registry import BUILT_IN


@dataclass(frozen=True, kw_only=True)
class FitPolicyOptions(Resumable, OnDevice, Parallel):
    datasets: Positional[tuple[Path, ...]]
    """LeRobot datasets of one robot."""
    out: Path
    """The policy's folder."""


def fit_policy(*datasets: Several, out: PathLike, **options: Any) -> FitPolicyResult:
    """Fit a policy to `datasets` by behaviour cloning, and save it in `out`.

    `options` are the flags of `oneiro fit policy`, such as `init`, `steps` and `successes_only`.
    """
    from oneiro.algorithms.fitting.cloning import clone_policy
    from oneiro.backend.device import pick_device

    given = with_several("datasets", datasets, options) | {"out": out}
    with command(FitPolicyOptions, given, CloneSettings) as (args, overrides):
        summary = clone_policy(
            args.datasets,
            resolve_settings(CloneSettings, "policy", overrides=overrides, defaults=_defaults),
            args.out,
            pick_device(args.device),
            workers=args.worker_count,
            monitor=Terminal(),
            **args.on_existing,
        )
    return FitPolicyResult(summary)


def architecture_at(policy: object) -> str:
    """Anything that is no policy passes for the built-in one here, and is refused later."""
    from oneiro.policies.detection import find_architecture

    if not policy or not isinstance(policy, str):
        return BUILT_IN
    return find_architecture(local_folder(Path(policy))) or BUILT_IN


def _defaults(table: Table) -> Table:
    if table.get("init"):
        return architecture_defaults(architecture_at(table["init"]), "tune")
    return architecture_defaults(str(table.get("architecture", BUILT_IN)).casefold(), "clone")
