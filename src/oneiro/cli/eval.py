"""`oneiro eval`"""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro
from tyro.conf import Positional

from oneiro.api.claims import claimed
from oneiro.api.options import OnDevice, Parallel, Resumable, recipe_settings, settings_in
from oneiro.api.terminal import Terminal
from oneiro.cli.scores import describe_ranking, describe_scores
from oneiro.core.errors import OneiroError
from oneiro.core.files import format_stamp
from oneiro.core.hub import local_folder
from oneiro.core.records import to_plain
from oneiro.core.residual import is_latent_world
from oneiro.envs.options import SimulatorOptions
from oneiro.evaluation.settings import EvalSettings
from oneiro.rl.settings import TrainSettings
from oneiro.runs.folder import run_holding
from oneiro.world.config import SuccessChoice


@dataclass(frozen=True, kw_only=True)
class Args(Resumable, OnDevice, Parallel, SimulatorOptions, EvalSettings):
    env: Positional[tuple[str, ...]] = ()
    """The real environment, or several to pool: tabletop, metaworld/TASK, libero/SUITE[/TASK],
    robocasa/TASK, libero-safety/SUITE/LEVEL[/TASK], a Gymnasium id, module:factory or a server's
    URL. A recipe may name it."""
    preflight: Path | None = None
    """A dataset recorded in the (first) environment. One of its successes is replayed first, and
    nothing is scored unless it looks the same and succeeds again."""
    world: Path | None = None
    """In place of a real environment, imagine the episodes in this world. It ranks the policy, or
    all of a run's checkpoints, and the baseline, and gives no verdict."""
    starts: Path | None = None
    """With --world: by default its own."""
    success: SuccessChoice = SuccessChoice()
    out: Path | None = None
    """Where to save the result and videos. For a run's policy, a new folder in that run."""
    recipe: str | None = None
    """A recipe of `train`. Its protocol and budgets are used, and its policy is the baseline."""


def defaults(flags: list[str]) -> Args:
    recipe = recipe_settings(flags, "train", TrainSettings)
    given = {key: value for key, value in vars(recipe.protocol).items() if value is not None}
    del given["published"]
    if "env" in given:
        given["env"] = (given["env"],)
    if recipe.safety.rule == "oneiro":  # CodeWorld-Safe's budget is no share of episodes.
        given |= {"safety_budget": recipe.safety_budget, "channel_budgets": recipe.channel_budgets}
    baseline = str(recipe.policy) if recipe.policy else None
    return Args(
        policy=tyro.MISSING, baseline=baseline, vla=recipe.vla, success=recipe.success, **given
    )


def run(args: Args) -> dict[str, Any]:
    from oneiro.envs.registry import find_env
    from oneiro.evaluation.real.evaluate import evaluate

    if args.world:
        return _imagine(args, args.world)
    if not args.env:
        raise OneiroError(
            "Name the environment, as in `oneiro eval tabletop`, or give a --recipe that does."
        )
    flags = ["--recipe", args.recipe] if args.recipe else []
    published = recipe_settings(flags, "train", TrainSettings).protocol.published
    holder = None if args.out else run_holding(Path(args.policy))
    with holder.new_evaluation() if holder else nullcontext(args.out) as out, claimed(out):
        return evaluate(
            [find_env(name, settings_in(args, SimulatorOptions)) for name in args.env],
            settings_in(args, EvalSettings),
            out,
            workers=args.worker_count,
            device=args.device,
            check_against=args.preflight,
            published=dict(zip(("baseline", "policy"), published, strict=False)) or None,
            monitor=Terminal(),
            **args.on_existing,
        ).to_json()


def _imagine(args: Args, world: Path) -> dict[str, Any]:
    from oneiro.backend.device import pick_device
    from oneiro.evaluation.model_based.video import rank_in_imagination
    from oneiro.workflows.latent_ranking import rank_in_latent_world

    if args.out or (args.env and not args.recipe):
        raise OneiroError(
            "With --world nothing is real or saved. Leave out the environment and --out."
        )
    settings, device = settings_in(args, EvalSettings), pick_device(args.device)
    if not is_latent_world(local_folder(world)):
        ranking = rank_in_imagination(
            world, settings, args.starts, args.success, device, Terminal()
        )
    elif args.starts:
        raise OneiroError("A latent world model begins from its own episodes. Leave out --starts.")
    else:
        ranking = rank_in_latent_world(world, settings, device, Terminal())
    return format_stamp("ranking") | to_plain(ranking)


def summarise(result: dict[str, Any]) -> str:
    if result["source"] == "imagined":
        return describe_ranking(result)
    saved = f"Saved to {result['saved_to']}." if "saved_to" in result else "Pass --out to save it."
    if videos := result.get("violation_videos"):
        saved += (
            f" Videos of violations are in {Path(result['saved_to'], videos[0]['file']).parent}."
        )
    lines = [describe_scores(result), saved]
    if published := result.get("published"):
        lines.insert(
            1,
            "Published for this recipe: {baseline:.1%} before, {policy:.1%} after.".format(
                **published
            ),
        )
    return "\n".join(lines)
