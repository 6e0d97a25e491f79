"""Choosing the method of `improve`, and resolving its settings. This imports no torch."""

from __future__ import annotations

from dataclasses import fields, replace
from pathlib import Path

from oneiro.config.recipes import read_recipe
from oneiro.config.resolve import Table, resolve_settings
from oneiro.core.errors import OneiroError
from oneiro.core.hub import is_hub_id
from oneiro.core.migrations import earlier_distill_defaults, require_resumable, retuned_settings
from oneiro.evaluation.rounds import ImproveFolder
from oneiro.pipeline.finetune.settings import ROBOT_BUDGET, FinetuneRecipe
from oneiro.pipeline.residual.settings import ROBOT_DEFAULTS, ResidualRecipe
from oneiro.runs.resume import without
from oneiro.wire.urls import is_url

ImproveSettings = ResidualRecipe | FinetuneRecipe

RECIPES = {"residual": ResidualRecipe, "finetune": FinetuneRecipe}
TABLES_THAT_IMPLY_FINETUNING = {"fit", "keyframes", "distill", "train"}


def resolve_improve(out: Path, recipe: str | None, flags: Table, resume: bool) -> ImproveSettings:
    """`flags` holds only those that were given, as nested tables."""
    run = ImproveFolder(out)
    stored = run.read().settings if resume and run.exists() else {}
    require_resumable(stored, out)
    recipe_file, from_recipe = read_recipe(recipe, "improve") if recipe else (None, {})
    method = method_of(from_recipe if recipe else stored, flags.get("method"))
    if stored and method_of(stored) != method:
        raise OneiroError(
            f"{out} began with the method {method_of(stored)}. Keep to that, or start a new run "
            "with another --out."
        )
    _refuse_other_methods(method, from_recipe, recipe_file, flags)
    flags = flags | {"method": method}
    if method == "residual":
        return _residual_settings(recipe, flags, stored)
    return _finetune_settings(recipe, flags, stored, "distill" in from_recipe | flags)


def _residual_settings(recipe: str | None, flags: Table, stored: Table) -> ResidualRecipe:
    # A stored file may name no code and no server, so those are given again.
    kept = without(stored, ("policy", "env", "simulator.python"))
    settings = resolve_settings(
        ResidualRecipe, "improve", recipe=recipe, overrides=flags, stored=kept,
        defaults=lambda chosen: {} if chosen.get("env") else ROBOT_DEFAULTS,
    )  # fmt: skip
    earlier = [Path(name) for name in stored.get("datasets", ())]
    return replace(settings, datasets=_with_earlier(settings.datasets, earlier))


def _finetune_settings(
    recipe: str | None, flags: Table, stored: Table, distils: bool
) -> FinetuneRecipe:
    if is_url(str(flags.get("policy"))):
        raise OneiroError("A served policy cannot be fine-tuned. Pass --method residual.")
    # A resumed run keeps its values where a later release has changed the defaults.
    train, distill = stored.get("train"), stored.get("distill")
    retuned = {"train": retuned_settings(train)} if isinstance(train, dict) else {}
    if distils and isinstance(distill, dict):  # A recipe may have dropped its [distill] since.
        retuned["distill"] = earlier_distill_defaults(distill)
    return resolve_settings(
        FinetuneRecipe,
        "improve",
        recipe=recipe,
        overrides=flags,
        stored=retuned,
        pinned=without(stored, ["policy"]),  # A shipped policy moves with the installation.
        defaults=lambda chosen: {} if chosen.get("env") else {"budget": ROBOT_BUDGET},
    )


def method_of(settings: Table, flag: str | None = None) -> str:
    """`settings` are a recipe's or a run's."""
    implied = "finetune" if settings.keys() & TABLES_THAT_IMPLY_FINETUNING else "residual"
    method = str(flag or settings.get("method", implied)).casefold()
    if method not in RECIPES:
        raise OneiroError(f"method is {method!r:.60}, but must be residual or finetune.")
    return method


def _with_earlier(datasets: tuple[Path, ...], earlier: list[Path]) -> tuple[Path, ...]:
    """Datasets that are given on resuming are added to the run's. One that has moved gives way."""
    kept = [path for path in earlier if path.is_dir() or is_hub_id(path) or path in datasets]
    known = {path.resolve() for path in kept}
    return (*kept, *(path for path in datasets if path.resolve() not in known))


def _refuse_other_methods(method: str, recipe: Table, source: Path | None, flags: Table) -> None:
    own = {field.name for field in fields(RECIPES[method])}
    foreign = {f.name for kind in RECIPES.values() for f in fields(kind)} - own
    if method == "residual" and (keys := sorted(foreign & recipe.keys())):
        raise OneiroError(
            f"{source}: '{keys[0]}' is a setting of fine-tuning, and the method is residual. "
            'Remove it, or set method = "finetune".'
        )
    if keys := sorted(foreign & flags.keys()):
        raise OneiroError(
            f"--{keys[0].replace('_', '-')} is not a flag of the method {method}. Leave it out, or "
            "pass another --method."
        )
