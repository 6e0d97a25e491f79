"""One round of the residual method, as a list of stages."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch

from oneiro.algorithms.latent_world import fit_latent_world
from oneiro.algorithms.residual import plan_residual, train_residual
from oneiro.algorithms.settings import LatentFitSettings, ResidualTrainSettings
from oneiro.backend.device import release_memory
from oneiro.core.errors import NothingToLearnError, OneiroError
from oneiro.core.monitor import Monitor
from oneiro.core.residual import residual_bound
from oneiro.episodes.dataset import Dataset
from oneiro.evaluation.audits.latent import audit_latent_world, read_latent_audit
from oneiro.evaluation.rounds import ImproveFolder, Round, RoundFolder, RoundScore
from oneiro.pipeline.judging import (
    after_a_failed_audit,
    audit_outcome,
    imagined_rate,
    judged,
    measure_candidate,
)
from oneiro.pipeline.residual_plan import ResidualRun
from oneiro.rollout.collect import collect
from oneiro.rollout.settings import CollectSettings

UNMEASURED = "Only the last round's policy is measured. This one records the next round's episodes."


@dataclass(frozen=True)
class RoundContext:
    plan: ResidualRun
    run: ImproveFolder
    number: int
    device: torch.device
    workers: int
    monitor: Monitor

    @property
    def folder(self) -> RoundFolder:
        return self.run.round(self.number)

    @property
    def episodes(self) -> int:
        return self.plan.recorded[self.number - 1]

    def seed(self, stage: str) -> int:
        return self.plan.seed(stage, self.number)

    def announce(self, doing: str) -> None:
        self.monitor.stage(f"Round {self.number} of {self.plan.loop.rounds}: {doing}.")


class Stage(NamedTuple):
    doing: str
    run: Callable[[RoundContext], None]
    done_by: Callable[[RoundFolder], Path]
    """It is written whole or not at all, so the stage is skipped once this exists."""


def _record(context: RoundContext) -> None:
    plan, method = context.plan, context.plan.stages.residual
    earlier = (
        context.run.round(number).train.policy for number in range(context.number - 1, 0, -1)
    )
    player = next(filter(Path.exists, earlier), None)
    share = method.exploration if player else method.first_exploration
    settings = CollectSettings(
        policy=str(player or plan.policy),
        episodes=context.episodes,
        seed=context.seed("collect"),
        chunk=plan.chunk,
        cameras=plan.loop.cameras,
        # The base is shown these frames again, and must propose just what it did.
        frames="png",
        observe="calls",
        noise=tuple((share * residual_bound(plan.env.spec.action)).tolist()),
        vary_noise=True,
        vla=plan.loop.vla,
    )
    collect(
        plan.env, settings, context.folder.episodes, workers=context.workers,
        device=str(context.device), resume=True, monitor=context.monitor,
    )  # fmt: skip


def _fit(context: RoundContext) -> None:
    plan, run = context.plan, context.run
    own = [run.round(number).episodes for number in range(1, context.number + 1)]
    settings = LatentFitSettings(
        **vars(plan.stages.residual.fit), policy=str(plan.policy), encoder=plan.loop.encoder,
        cameras=plan.loop.cameras, cache=run.latents, seed=context.seed("fit"), vla=plan.loop.vla,
    )  # fmt: skip
    try:
        fit_latent_world(
            [*own, *plan.given_datasets(run)], settings, context.folder.world, context.device,
            robot=plan.env.spec, max_steps=plan.env.max_steps, workers=context.workers,
            monitor=context.monitor,
        )  # fmt: skip
    except NothingToLearnError:
        raise OneiroError(
            f"{plan.policy} succeeded in none of its {sum(plan.recorded[: context.number])} "
            "episodes, so there is no reward to learn from. They are kept. Run this again with "
            "--resume and --datasets DEMONSTRATIONS, or improve a policy that sometimes succeeds."
        ) from None


def _audit(context: RoundContext) -> None:
    audit_latent_world(context.folder.world, (), context.folder.audit, context.device)


def _train(context: RoundContext) -> None:
    plan, loop = context.plan, context.plan.loop
    settings = ResidualTrainSettings(
        **vars(plan.stages.residual.train), world=context.folder.world, policy=str(plan.policy),
        safety_budget=loop.safety_budget, channel_budgets=loop.channel_budgets,
        seed=context.seed("train"), vla=loop.vla,
    )  # fmt: skip
    training, run = plan_residual(settings), context.folder.train
    train_residual(training, run, context.device, overwrite=True, monitor=context.monitor)


STAGES = (
    Stage("recording episodes", _record, lambda folder: folder.world),
    Stage("fitting a latent world model", _fit, lambda folder: folder.world),
    Stage("auditing it", _audit, lambda folder: folder.audit),
    Stage("training a residual in it", _train, lambda folder: folder.train.policy),
)


def play_residual_round(
    plan: ResidualRun,
    run: ImproveFolder,
    number: int,
    device: torch.device,
    workers: int,
    monitor: Monitor,
) -> Round:
    context = RoundContext(plan, run, number, device, workers, monitor)
    try:
        for stage in STAGES:
            if not stage.done_by(context.folder).exists():
                context.announce(stage.doing)
                release_memory()
                stage.run(context)
    except NothingToLearnError as error:  # The next round's episodes may mend it.
        result, reason = _outcome(context), f"There was no training. {error}"
        if result.audit == "failed":
            recorded = [run.round(earlier).episodes for earlier in range(1, number + 1)]
            goes_on = number < plan.loop.rounds
            reason += f" {after_a_failed_audit(recorded, '[residual.fit]', goes_on)}"
        return replace(result, reason=reason)

    imagined = imagined_rate(context.folder.train.read_metrics()[-1])
    result = replace(_outcome(context), candidate="train", imagined=imagined)
    if number not in plan.loop.measured_rounds:
        return result
    context.announce(f"measuring the residual against {plan.policy}")
    release_memory()
    evaluation = measure_candidate(
        plan, number, context.folder.train.policy, plan.policy, context.folder.evaluation,
        device, workers, monitor,
    )  # fmt: skip
    return judged(result, evaluation, plan)


def _outcome(context: RoundContext) -> Round:
    episodes = Dataset(context.folder.episodes).stream(range(context.episodes), cameras=())
    success = sum(episode.succeeded for episode in episodes) / context.episodes
    return Round(
        number=context.number,
        recorded_episodes=context.episodes,
        real_episodes=context.episodes,
        exploring=RoundScore.from_share(success, context.episodes),
        audit=audit_outcome(read_latent_audit(context.folder.audit)),
        training_budgets=context.plan.budgets,
        reason=UNMEASURED,
    )
