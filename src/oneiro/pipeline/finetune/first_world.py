"""The world model that the first round will fit, checked before any episode is recorded for it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from oneiro.algorithms.fitting.pretrained import PretrainedInit
from oneiro.algorithms.fitting.robot import RobotSettings
from oneiro.algorithms.fitting.settings import WorldFitSettings
from oneiro.config.recipes import merged
from oneiro.core.records import from_plain, to_plain
from oneiro.core.spec import Spec, require_compatible
from oneiro.data.corpus import Corpus
from oneiro.envs.kind import EnvKind
from oneiro.pipeline.finetune.settings import FinetuneRecipe
from oneiro.pipeline.tables import resolve_table
from oneiro.world_model.video.config import SuccessChoice, SuccessRule, WorldConfig


def fit_settings(
    recipe: FinetuneRecipe,
    source: str,
    needs: Spec,
    pretrained: PretrainedInit | None,
    env: EnvKind,
) -> WorldFitSettings:
    """The table [fit]. `needs` is what the policy reads, which the world model must imagine."""
    rank = recipe.fit.get("adapter_rank")
    inherited = pretrained.defaults(rank if isinstance(rank, int) else None) if pretrained else {}
    defaults = merged(to_plain(WorldFitSettings()), inherited)
    fit = resolve_table(recipe, source, "fit", WorldFitSettings, defaults)
    # Training's rule is the one by which the world model is calibrated, audited and distilled.
    chosen = from_plain(SuccessChoice, recipe.train.get("success", {}), f"{source}, in [train]")
    rule = chosen.over(fit.success.over(pretrained.config.success if pretrained else SuccessRule()))
    # A pretrained model keeps its cameras, unless [fit.robot] takes it to a robot that lacks them.
    cameras = pretrained.cameras if pretrained else ()
    if fit.robot != RobotSettings() and not set(cameras) <= set(env.spec.cameras):
        cameras = ()
    return replace(
        fit,
        success=SuccessChoice(rule.frames, rule.threshold),
        cameras=tuple(cameras or fit.cameras or needs.cameras),
        state=fit.state or bool(needs.state),
    )


def planned_world(
    fit: WorldFitSettings, pretrained: PretrainedInit | None, env: EnvKind, datasets: Sequence[Path]
) -> WorldConfig:
    """Only its frame stride and its chunk are sure to be those of the fitted model."""
    seen = env.spec.with_cameras(fit.cameras, env.name)
    if pretrained is None:
        parts = fit.codec, fit.dynamics, fit.sampler, fit.head
        config = WorldConfig(fit.robot.applied_to(seen), env.max_steps, *parts)
    else:
        own = pretrained.config.spec
        if pretrained.cameras and fit.robot == RobotSettings():
            require_compatible(
                replace(own.robot, state=()), f"The world {fit.init}", seen, env.name
            )
        if datasets:
            corpus = pretrained.corpus(datasets, fit)
            new_actions = pretrained.needs_new_actions(corpus.spec.action, fit)
            config = pretrained.planned(corpus, fit, new_actions)
        else:
            stride = fit.robot.stride or own.frame_stride
            config = replace(pretrained.config, spec=replace(own, frame_stride=stride))
    if datasets and config.spec.action.assumed and env.spec.action.assumed:
        Corpus(datasets, ()).require_known_actions("`actions` under [fit.robot] as")
    return replace(config, robot_chunk=fit.robot.chunk or config.robot_chunk)
