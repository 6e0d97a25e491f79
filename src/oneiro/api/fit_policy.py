"""`oneiro.fit_policy`"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tyro.conf import Positional

from oneiro.algorithms.fitting.settings import CloneSettings
from oneiro.api.arguments import PathLike, Several
from oneiro.api.calls import command, with_several
from oneiro.api.options import OnDevice, Parallel, Resumable
from oneiro.api.results import FitPolicyResult
from oneiro.api.terminal import Terminal
from oneiro.config.recipes import architecture_defaults
from oneiro.config.resolve import Table, resolve_settings
from oneiro.core.errors import OneiroError, require_positive
from oneiro.core.hub import local_folder
from oneiro.policies.registry import BUILT_IN

# With --teacher, the teacher's base fixes these.
FIXED_BY_TEACHER = "init", "architecture", "cameras", "state", "actions", "size", "vla_size"


@dataclass(frozen=True, kw_only=True)
class FitPolicyOptions(Resumable, OnDevice, Parallel):
    datasets: Positional[tuple[Path, ...]]
    """LeRobot datasets of one robot. With --teacher, by default those that its run learned from."""
    out: Path
    """The policy's folder."""
    teacher: Path | None = None
    """A residual, or its run, to distil into the weights of its base. The base then learns the
    teacher's actions on the recorded frames, and not the recorded actions."""
    largest_change: float | None = None
    """With --teacher: how far the new policy's actions may lie from its base's on recorded frames,
    on average and in units of the residual's bound. By default 2."""


def fit_policy(*datasets: Several, out: PathLike, **options: Any) -> FitPolicyResult:
    """Fit a policy to `datasets` by behaviour cloning, and save it in `out`.

    `options` are the flags of `oneiro fit policy`, such as `init`, `steps` and `successes_only`.
    With `teacher`, a residual is distilled into its base, and `datasets` may be left out.
    """
    from oneiro.algorithms.fitting.cloning import clone_policy
    from oneiro.backend.device import pick_device

    given = with_several("datasets", datasets, options) | {"out": out}
    with command(FitPolicyOptions, given, CloneSettings) as (args, overrides):
        if args.teacher:
            return FitPolicyResult(_distil(args, args.teacher, overrides))
        if args.largest_change is not None:
            raise OneiroError("--largest-change needs a --teacher. Give one, or leave it out.")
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


def _distil(args: FitPolicyOptions, name: Path, overrides: Table) -> dict[str, Any]:
    from oneiro.algorithms.fitting.residual_distillation import distil_residual
    from oneiro.algorithms.fitting.teacher import open_teacher
    from oneiro.backend.device import pick_device

    require_positive(args, "largest_change")
    for key in FIXED_BY_TEACHER:
        if key in overrides:
            flag = key.replace("_", "-")
            raise OneiroError(
                f"With --teacher, the policy is the teacher's base. Leave out --{flag}."
            )
    teacher = open_teacher(name, resolve_settings(CloneSettings, "policy", overrides=overrides).vla)
    student = teacher.student
    defaults = architecture_defaults(student.config.architecture, "tune")
    if student.footprint and not student.footprint.is_large:
        defaults |= architecture_defaults(student.config.architecture, "distil_small")
    settings = resolve_settings(
        CloneSettings, "policy", overrides=overrides, defaults=lambda _: defaults
    )
    return distil_residual(
        teacher, args.datasets, settings, args.out, pick_device(args.device),
        largest_change=args.largest_change, workers=args.worker_count, monitor=Terminal(),
        **args.on_existing,
    )  # fmt: skip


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
