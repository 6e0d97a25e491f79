"""`eval --world` in a latent world model: its estimates for residuals and base policies."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import torch

from oneiro.algorithms.residual.latent_world import fitted_for
from oneiro.core.errors import OneiroError
from oneiro.core.hub import local_folder
from oneiro.core.monitor import Monitor
from oneiro.data.instructions import MOST_TASKS
from oneiro.evaluation.audits.cross_validation import cross_validate
from oneiro.evaluation.model_based.latent import Act, estimate
from oneiro.evaluation.model_based.video import ImaginedScore, ImaginedTask, Ranking
from oneiro.evaluation.rates import Rate, rate_fields
from oneiro.evaluation.settings import EvalSettings
from oneiro.policies.folders import own_config
from oneiro.policies.frozen import find_base, open_base
from oneiro.policies.residual.correction import load_network
from oneiro.runs.folder import RunFolder
from oneiro.wire.urls import is_url
from oneiro.world_model.latent.folder import FittedWorld, load_latent_world


def rank_in_latent_world(
    name: Path, settings: EvalSettings, device: torch.device, monitor: Monitor
) -> Ranking:
    folder = local_folder(name)
    world, scores, warnings = load_latent_world(folder, device), [], []
    for given in filter(None, (settings.policy, settings.baseline)):
        policy = str(run.policy) if (run := RunFolder(Path(given))).exists() else given
        world, act = _as_residual(policy, settings, world, folder, monitor)
        if not world.data.reachable.any():
            raise OneiroError(
                f"No episode of the world model {name} was played much as {policy} plays, so it "
                "has no estimate. Fit one on that policy's episodes."
            )
        score, episodes = _score(policy, world, act)
        scores.append(score)
        audit = cross_validate(world.model, world.data)
        if not audit.trusted:
            warnings.append(f"The world model {name} is not trusted. {' '.join(audit.reasons)}")
    if settings.budgets:
        warnings.append("Only real episodes can say whether a safety budget is met.")
    scores.sort(key=lambda score: -score.imagined_success)
    return Ranking("imagined", str(name), episodes, tuple(scores), tuple(dict.fromkeys(warnings)))


def _as_residual(
    policy: str, settings: EvalSettings, world: FittedWorld, folder: Path, monitor: Monitor
) -> tuple[FittedWorld, Act]:
    """The world model for the policy's base. Any other policy is its own base, with no residual."""
    spec, device = world.model.config.spec, world.data.latents.device
    place = None if is_url(policy) else local_folder(Path(policy))
    config = place and own_config(place)
    if place and config and config.residual:
        network = load_network(config, place, device)
        if network.projection.gives_same_states(world.model.projection):
            known = world.model.config.base
            if not (known and known.is_same(config.residual.base)):
                base = find_base(config.residual.base, place, spec, settings.vla)
                world = fitted_for(base, world, folder, monitor)
            return world, network.actor
    base = open_base(policy, settings.vla, spec, f"the world model {folder}")
    world = fitted_for(base, world, folder, monitor)
    if (chunk := world.model.config.chunk) < base.chunk:
        monitor.warn(
            f"{policy} is imagined as running only {chunk} of its {base.chunk} actions from each "
            f"call. To measure it alike, pass --chunk {chunk}."
        )
    return world, lambda latents: latents.new_zeros(*latents.shape[:-1], spec.action.size)


def _score(policy: str, world: FittedWorld, act: Act) -> tuple[ImaginedScore, int]:
    model, data, config = world.model, world.data, world.model.config
    overall = estimate(model, data, act)
    success, *unsafe = (Rate.from_share(share, overall.episodes) for share in overall.rates)
    score = ImaginedScore(policy, **rate_fields(imagined_success=success))
    if unsafe:
        channels = dict(zip(config.spec.cost_channels, unsafe[1:], strict=True))
        score = replace(
            score,
            imagined_violations={name: rate.value for name, rate in channels.items()},
            imagined_violation_intervals={name: rate.interval for name, rate in channels.items()},
            **rate_fields(imagined_unsafe=unsafe[0]),
        )
    played = data.tasks[data.within_reach].unique().tolist()
    if 1 < len(played) <= MOST_TASKS:
        tasks = {}
        for task in played:
            own = estimate(model, data, act, task)
            rate = Rate.from_share(own.rates[0], own.episodes)
            tasks[config.instructions[task]] = ImaginedTask(own.episodes, rate.value, rate.interval)
        score = replace(score, imagined_tasks=tasks)
    return score, overall.episodes
