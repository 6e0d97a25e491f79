"""`oneiro.evaluate`"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tyro.conf import Positional

from oneiro.algorithms.grpo.settings import TrainSettings
from oneiro.api.arguments import PathLike
from oneiro.api.calls import command, stated, with_several
from oneiro.api.claims import claimed
from oneiro.api.options import OnDevice, Parallel, Resumable, settings_in
from oneiro.api.results import EvaluationResult
from oneiro.api.terminal import Terminal
from oneiro.config.resolve import Table, resolve_settings
from oneiro.core.errors import OneiroError
from oneiro.core.files import format_stamp
from oneiro.core.hub import local_folder
from oneiro.core.records import to_plain
from oneiro.core.residual import is_latent_world
from oneiro.envs.options import SimulatorOptions
from oneiro.evaluation.settings import EvalSettings
from oneiro.runs.folder import run_holding
from oneiro.world_model.video.config import SuccessChoice


@dataclass(frozen=True, kw_only=True)
class EvalOptions(Resumable, OnDevice, Parallel, SimulatorOptions):
    env: Positional[tuple[str, ...]] = ()
    """The real environment, or several to pool: tabletop, metaworld/TASK, libero/SUITE[/TASK],
    robocasa/TASK, libero-safety/SUITE/LEVEL[/TASK], a Gymnasium id, module:factory or a server's
    URL. A recipe may name it."""
    preflight: Path | None = None
    """A dataset recorded in the (first) environment. One of its successes is replayed first, and
    nothing is scored unless it looks the same and succeeds again."""
    world: Path | None = None
    """In place of a real environment, imagine the episodes in this world model. It ranks the
    policy, or all of a run's checkpoints, and the baseline, and gives no verdict."""
    starts: Path | None = None
    """With --world: the initial states; by default the world model's own."""
    out: Path | None = None
    """Where to save the result and videos. For a run's policy, a new folder in that run."""
    recipe: str | None = None
    """A recipe of `train`. Its protocol and budgets are used, and its policy is the baseline."""


@dataclass(frozen=True, kw_only=True)
class EvalProtocol(EvalSettings):
    """What a recipe may set."""

    success: SuccessChoice = SuccessChoice()


def evaluate(*env: str | Sequence[str], policy: PathLike, **options: Any) -> EvaluationResult:
    """Measure `policy` in real episodes of `env`. With a `baseline`, give a paired verdict.

    `options` are the flags of `oneiro eval`, such as `baseline`, `episodes`, `seed` and `out`.
    With `world`, the episodes are imagined, and the result is only a `ranking`.
    """
    given = with_several("env", env, options) | {"policy": policy}
    with command(EvalOptions, given, EvalProtocol) as (args, overrides):
        recipe = resolve_settings(TrainSettings, "train", recipe=args.recipe)
        settings = resolve_settings(
            EvalProtocol, "train", overrides=overrides, defaults=lambda _: _protocol_of(recipe)
        )
        if args.world:
            return EvaluationResult(_imagine(args, settings, args.world))
        return EvaluationResult(_measure(args, settings, recipe))


def _protocol_of(recipe: TrainSettings) -> Table:
    table = stated(**vars(recipe.protocol) | {"env": None, "published": None})
    if recipe.safety.budgets_are_rates:
        table |= {"safety_budget": recipe.safety_budget, "channel_budgets": recipe.channel_budgets}
    table |= {"baseline": recipe.policy, "vla": recipe.vla, "success": recipe.success}
    return to_plain(table)


def _measure(args: EvalOptions, settings: EvalProtocol, recipe: TrainSettings) -> Table:
    from oneiro.envs.registry import find_env
    from oneiro.evaluation.real.evaluate import evaluate as play

    names = args.env or ([recipe.protocol.env] if recipe.protocol.env else [])
    if not names:
        raise OneiroError(
            "Name the environment, as in `oneiro eval tabletop`, or give a --recipe that does."
        )
    published = dict(zip(("baseline", "policy"), recipe.protocol.published, strict=False))
    holder = None if args.out else run_holding(Path(settings.policy))
    with holder.new_evaluation() if holder else nullcontext(args.out) as out, claimed(out):
        return play(
            [find_env(name, settings_in(args, SimulatorOptions)) for name in names],
            settings_in(settings, EvalSettings),
            out,
            workers=args.worker_count,
            device=args.device,
            check_against=args.preflight,
            published=published or None,
            monitor=Terminal(),
            **args.on_existing,
        ).to_json()


def _imagine(args: EvalOptions, protocol: EvalProtocol, world: Path) -> Table:
    from oneiro.backend.device import pick_device
    from oneiro.evaluation.model_based.video import rank_in_imagination
    from oneiro.workflows.latent_ranking import rank_in_latent_world

    if args.out or (args.env and not args.recipe):
        raise OneiroError(
            "With --world nothing is real or saved. Leave out the environment and --out."
        )
    settings, device = settings_in(protocol, EvalSettings), pick_device(args.device)
    is_latent = is_latent_world(local_folder(world))
    if is_latent and args.starts:
        raise OneiroError("A latent world model begins from its own episodes. Leave out --starts.")
    if settings.exploration:
        raise OneiroError("--exploration is for real episodes. In a world, pass --exploration 0.")
    if is_latent:
        ranking = rank_in_latent_world(world, settings, device, Terminal())
    else:
        ranking = rank_in_imagination(
            world, settings, args.starts, protocol.success, device, Terminal()
        )
    return format_stamp("ranking") | to_plain(ranking)
