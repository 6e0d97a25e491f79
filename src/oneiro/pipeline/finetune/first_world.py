"""The world model that the first round will fit, checked before any episode is recorded for it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from oneiro.algorithms.fitting.pretrained import PretrainedInit
from oneiro.algorithms.fitting.robot import RobotSettings
from oneiro.algorithms.fitting.settings import WorldFitSettings
from oneiro.core.spec import require_compatible
from oneiro.data.corpus import Corpus
from oneiro.envs.kind import EnvKind
from oneiro.world_model.video.config import WorldConfig


def tied_cameras(
    fit: WorldFitSettings, pretrained: PretrainedInit | None, env: EnvKind
) -> tuple[str, ...]:
    """The pretrained world model's, unless [fit.robot] takes it to a robot that lacks them."""
    tied = pretrained.cameras if pretrained else ()
    return () if fit.robot != RobotSettings() and not set(tied) <= set(env.spec.cameras) else tied


def planned_world(
    fit: WorldFitSettings, pretrained: PretrainedInit | None, env: EnvKind, datasets: Sequence[Path]
) -> WorldConfig:
    """Its frame stride and its chunk are as they will be."""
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
