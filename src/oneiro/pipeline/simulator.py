"""Real episodes from an environment that Oneiro can step by itself."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

from oneiro.envs.kind import EnvKind
from oneiro.evaluation.real.evaluate import evaluate
from oneiro.evaluation.results import Evaluation, read_evaluation
from oneiro.evaluation.rounds import ImproveFolder
from oneiro.evaluation.settings import EvalSettings
from oneiro.pipeline.stage import EpisodeSource, RoundState, RunContext
from oneiro.rollout.collect import collect
from oneiro.rollout.settings import CollectSettings


class SimulatorSource(EpisodeSource):
    def datasets(self, run: ImproveFolder, number: int) -> list[Path]:
        return [run.round(earlier).episodes for earlier in range(1, number + 1)]

    def record(self, state: RoundState[Any], settings: CollectSettings) -> None:
        # A dataset exists before it is whole, so only the world model shows that it is.
        doing = f"recording {settings.episodes} episodes of {settings.policy}"
        if state.begin(doing, state.folder.world):
            collect(
                state.plan.env, settings, state.folder.episodes, workers=state.workers,
                device=state.plan.acting_device(state.device), resume=True, monitor=state.monitor,
            )  # fmt: skip

    def measure(self, state: RoundState[Any]) -> Evaluation:
        plan, out = state.plan, state.folder.evaluation
        settings = replace(
            plan.eval_settings(plan.tables.eval), policy=str(state.newest_policy),
            baseline=str(state.kept_policy), seed=state.seed("eval"),
        )  # fmt: skip
        if state.begin(f"measuring the new policy against {state.kept_policy}", out):
            # A benchmark's own layouts must not choose the policy that they will score.
            evaluate_in(plan.env.with_training_layouts(), settings, out, state)
        return read_evaluation(out)


def evaluate_in(
    env: EnvKind, settings: EvalSettings, out: Path, context: RunContext[Any]
) -> Evaluation:
    """With the run's workers and device. An evaluation that was interrupted goes on."""
    return evaluate(
        env, settings, out, workers=context.workers,
        device=context.plan.acting_device(context.device), resume=True, monitor=context.monitor,
    )  # fmt: skip
