"""`train` in a latent world model: from a frozen base policy to a residual over it."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from oneiro import __version__
from oneiro.algorithms.lagrangian import Gains, Multiplier
from oneiro.algorithms.residual.base import Algorithm
from oneiro.algorithms.residual.latent_world import fitted_for
from oneiro.algorithms.residual.settings import ResidualTrainSettings
from oneiro.backend.device import describe_device
from oneiro.core.budgets import ANY, match_budgets
from oneiro.core.errors import NothingToLearnError, OneiroError
from oneiro.core.files import fingerprint, staged_folder
from oneiro.core.hub import local_folder
from oneiro.core.interrupts import deferred_interrupt
from oneiro.core.monitor import SILENT, Monitor
from oneiro.core.records import to_plain
from oneiro.evaluation.audits.cross_validation import cost_faults, cross_validate
from oneiro.evaluation.model_based.latent import estimate
from oneiro.nn.actor import Actor
from oneiro.nn.support import Support
from oneiro.policies.config import ActionChange, PolicyConfig, Residual
from oneiro.policies.frozen import FrozenPolicy, find_base, open_base
from oneiro.policies.residual.correction import ResidualNetwork, save_residual
from oneiro.runs.folder import RunFolder, RunRecord
from oneiro.training.logs import MetricLog
from oneiro.world_model.latent.config import LatentWorldConfig, read_latent_config
from oneiro.world_model.latent.folder import FittedWorld, load_latent_world

GAINS = Gains(proportional=2.0, integral=0.5, cap=1.0)
ITERATIONS_PER_ESTIMATE = 100


@dataclass(frozen=True)
class ResidualPlan:
    settings: ResidualTrainSettings
    world: Path
    base: FrozenPolicy
    budgets: dict[str, float]

    def check(self, run: RunFolder, record: RunRecord, resume: bool, overwrite: bool) -> None:
        run.check(record, (self.world, Path(self.base.record.policy)), (), resume, overwrite)

    def record(self, run: RunFolder, device: torch.device) -> RunRecord:
        places = {"world": str(run.portable(self.world)), "policy": self.base.record.policy}
        return RunRecord(
            to_plain(self.settings) | places | {"method": "residual"},
            {"policy": self.base.fingerprint, "world": fingerprint(self.world)},
            describe_device(device),
            {"oneiro": __version__, "torch": torch.__version__},
        )


def plan_residual(settings: ResidualTrainSettings) -> ResidualPlan:
    if settings.world is None:
        raise OneiroError("Name the world model with --world.")
    settings.checked_options()
    folder, named = local_folder(settings.world), f"the world model {settings.world}"
    config = read_latent_config(folder)
    if settings.policy:
        base = open_base(settings.policy, settings.vla, config.spec, named)
    elif config.base:
        base = find_base(config.base, folder, config.spec, settings.vla)
    else:
        raise OneiroError("Name the policy to improve with --policy.")
    return ResidualPlan(settings, folder, base, _budgets(settings, config))


def train_residual(
    plan: ResidualPlan,
    run: RunFolder,
    device: torch.device,
    *,
    resume: bool = False,
    overwrite: bool = False,
    monitor: Monitor = SILENT,
) -> list[dict[str, Any]]:
    """Returns the log's rows. It is so short that an unfinished run is begun again."""
    record = plan.record(run, device)
    plan.check(run, record, resume, overwrite)
    if resume and run.policy.exists():
        return run.read_metrics()
    world = fitted_for(plan.base, load_latent_world(plan.world, device), plan.world, monitor)
    _require_usable(world, plan)
    if overwrite:
        run.clear()
    run.write(record)
    log = MetricLog(run, first_iteration=0)
    _save(world, plan, _train(world, plan, log, monitor), run.policy)
    return log.rows


@deferred_interrupt()
def _save(world: FittedWorld, plan: ResidualPlan, actor: Actor, out: Path) -> None:
    config = world.model.config
    changes = _changes(world, actor)
    residual = Residual(
        plan.base.record, config.size, config.chunk, changes, config.limits, config.instructions
    )
    seen = tuple(sorted({*config.seen_scenes, *plan.base.seen_scenes}))
    spec = replace(config.spec, cost_channels=())
    with staged_folder(out) as folder:
        described = PolicyConfig("residual", spec, seen_scenes=seen, residual=residual)
        network = ResidualNetwork(world.model.projection, actor, _support(world))
        save_residual(folder, described, world.encoder, network)


def _train(world: FittedWorld, plan: ResidualPlan, log: MetricLog, monitor: Monitor) -> Actor:
    model, config, settings = world.model, world.model.config, plan.settings
    torch.manual_seed(settings.seed)
    actor = Actor(model.projection.size, config.size.hidden, config.spec.action.size)
    actor.to(world.data.latents.device)
    learner: Algorithm = settings.algorithm_class(model, actor, world.data, settings)
    began, of_base = time.monotonic(), _estimated(world, actor)
    multipliers = [
        _first_multiplier(channel, of_base[f"unsafe/{channel}"], plan.budgets.get(channel, 1.0))
        for channel in config.events[1:]
    ]
    learner.weigh_violations([one.value for one in multipliers])
    log.add(0, of_base)
    with monitor.task("train", settings.iterations) as progress:
        for done, _ in learner.train():
            row = {"train/discounted_return": float(learner.imagined_return[0])}
            if multipliers or done % ITERATIONS_PER_ESTIMATE == 0 or done == settings.iterations:
                row |= _estimated(world, actor)
            multipliers = [
                one.stepped(row[f"unsafe/{one.channel}"] - one.budget, GAINS) for one in multipliers
            ]
            learner.weigh_violations([one.value for one in multipliers])
            row |= {f"multiplier/{one.channel}": one.value for one in multipliers}
            log.add(done, row | {"time/total": time.monotonic() - began})
            progress(done)
    return actor


def _support(world: FittedWorld) -> Support | None:
    if world.model.config.limits is None:
        return None
    support = Support(world.model.projection.size).to(world.data.latents.device)
    support.fit(world.data.latents, world.data.episodes)
    return support


def _first_multiplier(channel: str, base_rate: float, budget: float) -> Multiplier:
    """A policy that is less safe than its base is not promoted, so that rate is a budget too.

    Training is short, so the multiplier begins at the share of violations that must go.
    """
    budget = min(budget, base_rate)
    share = GAINS.cap * (1 - budget / base_rate)
    return Multiplier(channel, budget, value=share, integral=share)


def _estimated(world: FittedWorld, actor: Actor) -> dict[str, Any]:
    imagined = estimate(world.model, world.data, actor)
    success, *violations = imagined.rates
    unsafe = dict(zip(world.model.config.events[1:], violations, strict=True))
    row = {"imagined/success": success, "imagined/episodes": imagined.episodes}
    row |= {"imagined/unsafe": unsafe[ANY]} if unsafe else {}
    return row | {f"unsafe/{channel}": share for channel, share in unsafe.items()}


@torch.no_grad()
def _changes(world: FittedWorld, actor: Actor) -> tuple[ActionChange, ...]:
    model, data, action = world.model, world.data, world.model.config.spec.action
    bound = (model.bound * model.projection.action_scale).cpu()
    added = model.clipped(data.latents, actor(data.latents)).cpu() * bound  # [N, D]
    calls = (torch.arange(len(data)) - data.first_rows[data.episodes].cpu()).clamp(min=0)
    count = min(model.config.horizon, int(calls.max()) + 1)
    by_call = torch.stack([added[calls == call].mean(dim=0) for call in range(count)], dim=1)
    figures = (
        bound * model.projection.free.cpu(),
        added.mean(dim=0),
        added.square().mean(dim=0).sqrt(),
    )
    columns = zip(action.names, *(part.tolist() for part in figures), strict=True)
    return tuple(
        ActionChange(name, limit, mean, size, tuple(means))
        for (name, limit, mean, size), means in zip(columns, by_call.tolist(), strict=True)
    )


def _budgets(settings: ResidualTrainSettings, config: LatentWorldConfig) -> dict[str, float]:
    named = f"The world model {settings.world}"
    if settings.budgets and not config.spec.cost_channels:
        raise OneiroError(
            f"{named} has no cost model, so it cannot keep a safety budget. Fit it again on "
            "episodes that record violations."
        )
    return match_budgets(settings.budgets, config.spec.cost_channels, named)


def _require_usable(world: FittedWorld, plan: ResidualPlan) -> None:
    named = f"The world model {plan.settings.world}"
    outcomes = world.data.outcomes[world.data.reachable[world.data.first_rows]]
    # From 1, since a channel may be called "success" too.
    budgeted = [world.model.config.events.index(channel, 1) for channel in plan.budgets]
    if outcomes[:, 0].all() and not outcomes[:, budgeted].any():
        raise NothingToLearnError(
            f"{named} has seen no failure of this policy, so it cannot tell what to change. Add "
            "episodes of the policy, recorded with `oneiro collect --noise 0.15 --vary-noise`."
        )
    audit = cross_validate(world.model, world.data)
    faults = list(audit.reasons) if audit.failed else []
    faults += [text for name in plan.budgets for text in cost_faults(name, audit.violations[name])]
    if faults and not plan.settings.ignore_audit:
        raise NothingToLearnError(
            f"{named} failed its audit. {' '.join(faults)} Fit it again on more episodes."
        )
