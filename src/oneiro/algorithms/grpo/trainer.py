"""`train`: GRPO in imagination, with its logs, checkpoints and stopping rules."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np

from oneiro.algorithms.grpo.checkpoints import (
    TrainerState,
    restore_latest_checkpoint,
    save_checkpoint,
    save_policy,
    staged_by_all,
)
from oneiro.algorithms.grpo.codeworld import CodeWorldConstraint
from oneiro.algorithms.grpo.constraint import LOST_SUCCESS, Constraint
from oneiro.algorithms.grpo.defences import drop_decided_keyframes, gap_growth
from oneiro.algorithms.grpo.evaluation import evaluate_periodically, report_evaluation
from oneiro.algorithms.grpo.plan import Plan
from oneiro.algorithms.grpo.worker import Worker, open_worker
from oneiro.backend.noise import derive_seed
from oneiro.core.errors import NothingToLearnError, OneiroError
from oneiro.core.interrupts import AbandonedError, abandoned_at, deferred_interrupt
from oneiro.core.monitor import SILENT, Monitor
from oneiro.envs.real import RealEnv
from oneiro.runs.folder import RunFolder
from oneiro.training.logs import MetricLog
from oneiro.training.ranks import Ranks


def train(
    plan: Plan,
    run: RunFolder,
    ranks: Ranks,
    *,
    workers: int = 1,
    resume: bool = False,
    overwrite: bool = False,
    monitor: Monitor = SILENT,
) -> list[dict[str, Any]]:
    """Leaves the trained policy in `run.policy`, and returns the run's metrics."""
    ranks.require_shared(run.path)
    record = plan.record(run, ranks.device)
    plan.check(run, record, resume, overwrite)
    worker = open_worker(plan, ranks)
    restored = restore_latest_checkpoint(run, worker, monitor) if resume else None
    if restored:
        monitor.info(f"Resuming after iteration {restored.iteration}.")
    elif resume and run.policy.exists():
        raise OneiroError(
            f"{run.path} has a trained policy but no checkpoint to resume from. Train on from it "
            f"with --policy {run.policy} and another --out, or pass --overwrite to start again."
        )
    elif resume and run.metrics.exists():
        monitor.warn("No checkpoint was finished, so training begins again.")
    if plan.steps < worker.policy.chunk:
        monitor.info(
            f"The world runs {plan.steps} of the policy's {worker.policy.chunk} actions from each "
            f"call, and only those are trained. Evaluate with --chunk {plan.steps}."
        )
    settings = plan.settings
    if settings.drop_decided and settings.keyframe_share and not settings.borrows_rules:
        drop_decided_keyframes(plan.starts, worker, settings.seed, monitor)

    ranks.wait()  # All have checked the folder before it changes.
    with ExitStack() as stack:
        log, real = None, None
        if ranks.leads:
            if not resume:
                run.clear()
            run.write(record)
            log = MetricLog(run, restored.iteration + 1 if restored else 0)
        if ranks.leads and plan.real_env:
            real = RealEnv(plan.real_env, worker.policy.spec.cameras, workers)
            stack.callback(real.close)
        _Loop(plan, run, worker, restored or TrainerState(), real, log, monitor).run()
    with staged_by_all(run.policy, ranks) as folder:
        save_policy(worker, folder)
    return log.rows if log else []


def _constraint(plan: Plan, ranks: Ranks) -> Constraint | CodeWorldConstraint | None:
    settings, channels = plan.settings, plan.world_config.spec.cost_channels
    if settings.safety.rule == "codeworld":
        return CodeWorldConstraint(settings.safety_budget, settings.safety, settings.grpo, ranks)
    if channels:
        given, least = plan.budgets.given, plan.budgets.least
        return Constraint(given, channels, settings.safety, settings.grpo, ranks, least)
    return None


class _Loop:
    """Every rank runs it in step. Only the first has a `log` and a `real` environment."""

    def __init__(
        self,
        plan: Plan,
        run: RunFolder,
        worker: Worker,
        state: TrainerState,
        real: RealEnv | None,
        log: MetricLog | None,
        monitor: Monitor,
    ) -> None:
        self._plan, self._settings, self._run, self._worker = plan, plan.settings, run, worker
        self._state, self._real, self._log, self._monitor = state, real, log, monitor
        self._ranks, self._rows = worker.ranks, log.rows if log else []
        self._constraint, self._saved = _constraint(plan, worker.ranks), state.iteration
        self._exploits_world = self._warned_of_lost_success = False
        self._interrupted = threading.Event()

    def run(self) -> None:
        ranks, rows = self._ranks, self._rows
        lacks_evaluation = bool(rows) and "imagined/success" not in rows[-1]
        if ranks.of_first(not rows):
            self._record(self._evaluate())
        elif ranks.of_first(lacks_evaluation) and self._evaluation_is_due():
            metrics = self._evaluate()  # Ctrl-C cut the last one short.
            if self._log:
                self._log.amend(metrics)
        if self._gap_stops_run():
            return
        with deferred_interrupt() as self._interrupted:
            with suppress(AbandonedError):
                self._train()
            self._save()
        if self._is_stuck() and not self._exploits_world:
            self._give_up()

    def _train(self) -> None:
        settings, state, ranks = self._settings, self._state, self._ranks
        began = time.monotonic() - state.seconds
        with self._monitor.task("train", 1.0, self._share_done()) as progress:
            while not self._is_over():
                metrics = self._iterate(state.iteration + 1)
                state.iteration += 1
                state.seconds = ranks.of_first(time.monotonic() - began)
                # Costs alone may set a group's rollouts apart, though none of them ever succeeds.
                teaches = metrics["train/useful_groups"] and metrics["imagined/return"]
                state.empty_streak = 0 if teaches else state.empty_streak + 1
                metrics["time/total"] = state.seconds
                try:
                    metrics |= self._evaluate() if self._evaluation_is_due() else {}
                finally:
                    self._record(metrics)
                progress(min(1.0, self._share_done()), self._describe(metrics))
                self._exploits_world = self._evaluation_is_due() and self._gap_stops_run()
                if any(ranks.gather(self._interrupted.is_set())):
                    self._interrupted.set()
                    return
                if self._exploits_world:
                    return
                if state.iteration % settings.checkpoint_every == 0:
                    self._save()

    @contextmanager
    def _abandonable(self) -> Iterator[None]:
        """Around each rank's own work. If one drops it at an interrupt, all do.

        torchrun kills its ranks 30 seconds after a signal, and a rollout may take longer.
        """
        abandoned = False
        try:
            with abandoned_at(self._interrupted):
                yield
        except AbandonedError:
            abandoned = True
        if any(self._ranks.gather(abandoned)):
            self._interrupted.set()
            raise AbandonedError

    def _save(self) -> None:
        if self._state.iteration > self._saved:
            save_checkpoint(self._run, self._worker, self._state, self._settings.keep_checkpoints)
            self._saved = self._state.iteration

    def _is_over(self) -> bool:
        return self._share_done() >= 1 or self._is_stuck()

    def _evaluation_is_due(self) -> bool:
        return self._is_over() or self._state.iteration % self._settings.eval.every == 0

    def _record(self, metrics: dict[str, float]) -> None:
        if self._log:
            self._log.add(self._state.iteration, metrics)

    def _share_done(self) -> float:
        by_time = self._state.seconds / 3600 / (self._settings.hours or math.inf)
        return max(self._state.iteration / self._settings.iterations, by_time)

    def _iterate(self, iteration: int) -> dict[str, float]:
        """Nothing changes before the rollouts are complete."""
        settings, plan = self._settings, self._plan
        starts_seed, rollout_seed, update_seed = (
            derive_seed(settings.seed, purpose, iteration)
            for purpose in ("starts", "rollout", "update")
        )
        began = time.monotonic()
        grpo, worker = settings.grpo, self._worker
        share = settings.keyframe_share if len(plan.starts.keyframes) else 0.0
        chosen = plan.starts.choose(grpo.groups, share, starts_seed)
        with self._abandonable():
            experience = worker.roll_out(plan.starts.take, chosen, plan.steps, rollout_seed)
        chunks = 0 if experience.discarded else len(experience.order)
        frames = sum(self._ranks.gather(chunks)) * plan.steps
        rolled_out = time.monotonic()
        weighed, safety = None, dict[str, float]()
        if self._constraint:
            whole = np.isin(chosen, plan.starts.initial)
            weighed, self._state.constraint, safety = self._constraint.weigh(
                experience, whole, self._state.constraint
            )
            if safety.get(LOST_SUCCESS) and not self._warned_of_lost_success:
                self._warned_of_lost_success = True
                self._monitor.warn(
                    "Imagined success has fallen below where it began, so the safety constraint "
                    "is giving way. The policy may end above its budget."
                )
        learned = worker.grpo.update(experience, iteration, update_seed, weighed)
        ended = time.monotonic()
        return (
            safety
            | {
                "imagined/return": learned.pop("return"),
                "imagined/rollouts": grpo.groups * grpo.group_size,
                "imagined/frames": frames,
                "time/rollout": rolled_out - began,
                "time/world": worker.world_seconds,
                "time/update": ended - rolled_out,
                "speed/imagined_frames": frames / (rolled_out - began),
                "speed/useful_frames": learned.pop("useful_chunks") * plan.steps / (ended - began),
            }
            | {f"train/{name}": value for name, value in learned.items()}
        )

    def _gap_stops_run(self) -> bool:
        """Whether imagined success has run too far ahead of measured success. If so, it warns."""
        rows, limit = self._rows, self._settings.eval.stop_gap
        growth = self._ranks.of_first(gap_growth(rows) if self._real else 0.0)
        if growth > limit and rows:
            measured = [row for row in rows if "measured/success" in row]
            best = max(measured, key=lambda row: row["measured/success"])
            self._monitor.warn(
                f"Stopping, since the lead of imagined over measured success has grown by "
                f"{100 * growth:.0f} points. Measured success was highest after "
                f"{best['iteration']} iterations. Record this policy's real episodes and refit "
                "the world, or resume with a higher --eval.stop-gap."
            )
        return growth > limit

    def _evaluate(self) -> dict[str, float]:
        with self._abandonable(), self._worker.acting():
            if not self._ranks.leads:
                return {}
            metrics = evaluate_periodically(
                self._worker.policy, self._plan, self._worker, self._real
            )
        report_evaluation(metrics, self._state.iteration, self._settings.constrained, self._monitor)
        return metrics

    def _describe(self, metrics: dict[str, float]) -> str:
        unsafe = metrics.get("imagined/rollouts_unsafe")
        return (
            f"iteration {self._state.iteration}, imagined return {metrics['imagined/return']:.2f}, "
            f"{'' if unsafe is None else f'imagined unsafe {unsafe:.0%}, '}"
            f"rollout {metrics['time/rollout']:.2f} s, update {metrics['time/update']:.2f} s, "
            f"{metrics['speed/useful_frames']:,.0f} useful frames/s"
        )

    def _is_stuck(self) -> bool:
        return self._state.empty_streak >= self._settings.patience

    def _give_up(self) -> None:
        rows = self._ranks.of_first(self._rows)
        shares = [row["train/useful_groups"] for row in rows if "train/useful_groups" in row]
        facts = (
            f"Stopped after {self._state.empty_streak} iterations in a row with 0% useful groups "
            f"({sum(shares) / max(1, len(shares)):.0%} over the run): a group teaches only if some "
            "of its rollouts succeed and some fail."
        )
        if rows[-1].get("imagined/return") == 0:
            raise NothingToLearnError(
                f"{facts} The policy never succeeds in this world. Use later initial states: "
                "mine keyframes from successful episodes and raise --keyframe-share. Or raise "
                "--grpo.exploration, or begin with a stronger policy."
            )
        self._monitor.warn(
            f"{facts} Measure the policy with `oneiro eval`, or add harder initial states."
        )
