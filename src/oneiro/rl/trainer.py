"""`train`: GRPO in imagination, with its logs, checkpoints and stopping rules."""

from __future__ import annotations

import math
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import torch

from oneiro.backend.device import fast_dtype, synchronize
from oneiro.backend.noise import derive_seed
from oneiro.core.errors import OneiroError
from oneiro.core.files import staged_folder
from oneiro.core.monitor import SILENT, Monitor
from oneiro.core.processes import deferred_interrupt
from oneiro.envs.real import RealEnv
from oneiro.evaluation.results import WORRYING_GAP
from oneiro.policies.loading import load_policy
from oneiro.rl.checkpoints import TrainerState, load_latest_checkpoint, save_checkpoint
from oneiro.rl.experience import gather_experience
from oneiro.rl.grpo import Grpo
from oneiro.rl.looks import look
from oneiro.rl.plan import Plan, check_run_folder
from oneiro.training.logs import MetricLog
from oneiro.training.run_folder import RunFolder
from oneiro.world.env import ImaginedEnv, ReferenceEnv
from oneiro.world.imagination import Imagination
from oneiro.world.loading import load_world


def train(
    plan: Plan,
    run: RunFolder,
    device: torch.device,
    *,
    workers: int = 1,
    resume: bool = False,
    overwrite: bool = False,
    monitor: Monitor = SILENT,
) -> list[dict[str, Any]]:
    """Leaves the trained policy in `run.policy`, and returns the run's metrics."""
    record, settings = plan.record(run, device), plan.settings
    check_run_folder(run, plan, record, resume, overwrite)
    env = _open_env(plan, device)
    restored = load_latest_checkpoint(run, settings.grpo, device, monitor) if resume else None
    grpo, state = restored or (_fresh_learner(plan, device), TrainerState())
    if restored:
        monitor.info(f"Resuming after iteration {state.iteration}.")
    elif not resume:
        run.clear()
    elif run.policy.exists():
        raise OneiroError(
            f"{run.path} has a trained policy but no checkpoint to resume from. Train on from it "
            f"with --policy {run.policy} and another --out, or pass --overwrite to start again."
        )
    elif run.metrics.exists():
        monitor.warn("No checkpoint was finished, so training begins again.")
    run.write(record)
    if plan.steps < grpo.policy.chunk:
        monitor.info(
            f"The world runs {plan.steps} of the policy's {grpo.policy.chunk} actions from each "
            f"call, and only those are trained. Evaluate with --chunk {plan.steps}."
        )

    with ExitStack() as stack:
        log = stack.enter_context(closing(MetricLog(run, state.iteration + 1 if restored else 0)))
        real = None
        if plan.real_env:
            real = RealEnv(plan.real_env, grpo.policy.spec.cameras, workers)
            stack.callback(real.close)
        _Loop(plan, run, grpo, state, env, real, log, monitor).run()
    with staged_folder(run.policy) as folder:
        grpo.policy.save(folder)
    return log.rows


def _open_env(plan: Plan, device: torch.device) -> ImaginedEnv:
    settings = plan.settings
    world = load_world(plan.world, device, fast_dtype(device), settings.sampling_steps)
    if settings.reference:
        return ReferenceEnv(Imagination(world, reference=True), settings.horizon)
    return ImaginedEnv(Imagination(world, fp8=settings.fp8), settings.success, settings.horizon)


def _fresh_learner(plan: Plan, device: torch.device) -> Grpo:
    policy = load_policy(plan.policy, device)
    policy.config = replace(policy.config, seen_scenes=plan.seen_scenes)
    return Grpo(policy, plan.settings.grpo)


class _Loop:
    def __init__(
        self,
        plan: Plan,
        run: RunFolder,
        grpo: Grpo,
        state: TrainerState,
        env: ImaginedEnv,
        real: RealEnv | None,
        log: MetricLog,
        monitor: Monitor,
    ) -> None:
        self._plan, self._settings, self._run, self._grpo = plan, plan.settings, run, grpo
        self._state, self._env, self._real, self._log, self._monitor = (
            state,
            env,
            real,
            log,
            monitor,
        )

    def run(self) -> None:
        settings, state = self._settings, self._state
        if not self._log.rows:
            self._log.add(state.iteration, self._look())
        began = time.monotonic() - state.seconds
        with (
            deferred_interrupt() as interrupted,
            self._monitor.task("train", 1.0, self._share_done()) as progress,
        ):
            while self._share_done() < 1:
                state.iteration += 1
                metrics = self._iterate()
                state.seconds = time.monotonic() - began
                state.empty_streak = 0 if metrics["train/useful_groups"] else state.empty_streak + 1
                last = self._share_done() >= 1 or self._is_stuck()
                if last or state.iteration % settings.eval.every == 0:
                    metrics |= self._look()
                self._log.add(state.iteration, metrics | {"time/total": state.seconds})
                progress(min(1.0, self._share_done()), self._describe(metrics))

                stopping = interrupted.is_set()
                if last or stopping or state.iteration % settings.checkpoint_every == 0:
                    save_checkpoint(self._run, self._grpo, state, settings.keep_checkpoints)
                if stopping:
                    raise KeyboardInterrupt
                if self._is_stuck():
                    self._give_up(metrics)
                    return

    def _share_done(self) -> float:
        by_time = self._state.seconds / 3600 / (self._settings.hours or math.inf)
        return max(self._state.iteration / self._settings.iterations, by_time)

    def _iterate(self) -> dict[str, float]:
        settings, plan, iteration = self._settings, self._plan, self._state.iteration
        seeds = {
            purpose: derive_seed(settings.seed, purpose, iteration)
            for purpose in ("starts", "rollout", "update")
        }
        began = time.monotonic()
        starts = plan.starts.draw(settings.grpo.groups, settings.keyframe_share, seeds["starts"])
        experience = gather_experience(
            self._grpo.policy,
            self._env,
            starts,
            settings.grpo,
            plan.steps,
            seeds["rollout"],
        )
        synchronize(experience.rewards.device)
        rolled_out = time.monotonic()
        learned = self._grpo.update(experience, iteration, seeds["update"])
        ended = time.monotonic()
        frames = len(experience.episode_of) * plan.steps
        return {
            "imagined/return": learned.pop("return"),
            "imagined/rollouts": len(experience.rewards),
            "imagined/frames": frames,
            "time/rollout": rolled_out - began,
            "time/update": ended - rolled_out,
            "speed/imagined_frames": frames / (rolled_out - began),
            "speed/useful_frames": learned.pop("useful_chunks") * plan.steps / (ended - began),
        } | {f"train/{name}": value for name, value in learned.items()}

    def _look(self) -> dict[str, float]:
        seen = look(self._grpo.policy, self._plan, self._env, self._real)
        scores = [
            f"{source} {seen[f'{source}/success']:.0%} of {seen[f'{source}/episodes']}"
            for source in ("imagined", "measured")
            if f"{source}/success" in seen
        ]
        self._monitor.info(
            f"Success after {self._state.iteration} iterations: {', '.join(scores)}."
        )
        if (
            self._real
            and (gap := seen["imagined/success"] - seen["measured/success"]) > WORRYING_GAP
        ):
            self._monitor.warn(
                f"Imagined success is {100 * gap:.0f} points above measured success. "
                "The policy may be exploiting the world."
            )
        return seen

    def _describe(self, metrics: dict[str, float]) -> str:
        return (
            f"iteration {self._state.iteration}, imagined return {metrics['imagined/return']:.2f}, "
            f"rollout {metrics['time/rollout']:.2f} s, update {metrics['time/update']:.2f} s, "
            f"{metrics['speed/useful_frames']:,.0f} useful frames/s"
        )

    def _is_stuck(self) -> bool:
        return self._state.empty_streak >= self._settings.patience

    def _give_up(self, metrics: dict[str, float]) -> None:
        shares = [row["train/useful_groups"] for row in self._log.rows if row["iteration"]]
        facts = (
            f"Stopped after {self._state.empty_streak} iterations in a row with 0% useful groups "
            f"({sum(shares) / len(shares):.0%} over the run): a group teaches only if some of its "
            "rollouts succeed and some fail."
        )
        if metrics["imagined/return"] == 0:
            raise OneiroError(
                f"{facts} The policy never succeeds in this world. Use later starts: mine "
                "keyframes from successful episodes and raise --keyframe-share. Or raise "
                "--grpo.exploration, or begin with a stronger policy."
            )
        self._monitor.warn(f"{facts} Measure the policy with `oneiro eval`, or add harder starts.")
