"""`oneiro.audit`"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tyro.conf import Positional

from oneiro.api.arguments import PathLike, Several
from oneiro.api.calls import command, refuse_flags, with_several
from oneiro.api.options import OnDevice, Parallel, Writing, settings_in
from oneiro.api.results import AuditResult
from oneiro.api.terminal import Terminal
from oneiro.core.files import format_stamp
from oneiro.core.hub import local_folder
from oneiro.core.records import to_plain
from oneiro.core.residual import is_latent_world
from oneiro.evaluation.settings import AuditSettings


@dataclass(frozen=True, kw_only=True)
class AuditOptions(Writing, OnDevice, Parallel, AuditSettings):
    world: Positional[Path]
    """The world model's folder or Hugging Face id."""
    datasets: Positional[tuple[Path, ...]] = ()
    """Real successes and failures. A video world model leaves out those that it was fitted to. A
    latent one cross-validates them, and by default takes just those."""
    out: Path | None = None
    """A folder for the result and the videos."""


def audit(world: PathLike, *datasets: Several, **options: Any) -> AuditResult:
    """Test `world` against the real episodes in `datasets`, and say whether it can be trusted.

    `options` are the flags of `oneiro audit`, such as `out` and `episodes`.
    """
    from oneiro.backend.device import pick_device
    from oneiro.evaluation.audits import latent, video

    given = with_several("datasets", datasets, options) | {"world": world}
    with command(AuditOptions, given) as (args, _):
        device = pick_device(args.device)
        if is_latent_world(local_folder(args.world)):
            video_flags = {key: options[key] for key in vars(AuditSettings()) if key in options}
            refuse_flags(video_flags, "a latent world model's audit")
            validated = latent.audit_latent_world(
                args.world, args.datasets, args.out, device, overwrite=args.overwrite,
                monitor=Terminal(),
            )  # fmt: skip
            return AuditResult(format_stamp(latent.LATENT_AUDIT) | to_plain(validated))
        replayed = video.audit(
            args.world, args.datasets, settings_in(args, AuditSettings), args.out, device,
            workers=args.worker_count, overwrite=args.overwrite, monitor=Terminal(),
        )  # fmt: skip
        return AuditResult(format_stamp("audit") | to_plain(replayed))
