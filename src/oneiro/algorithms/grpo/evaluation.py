"""The periodic evaluation, without exploration: in imagination, and if asked in real episodes."""

from __future__ import annotations

from typing import Any

from oneiro.algorithms.grpo.plan import Plan
from oneiro.core.interfaces import Env, Policy
from oneiro.core.monitor import Monitor
from oneiro.envs.real import RealEnv
from oneiro.evaluation.model_based.video import imagined_outcomes
from oneiro.evaluation.real.measure import measure
from oneiro.evaluation.results import WORRYING_GAP
from oneiro.rollout.actors import Player


def evaluate_periodically(
    policy: Policy, plan: Plan, imagined: Env[Any, Any], real: RealEnv | None
) -> dict[str, float]:
    settings = plan.settings.eval
    succeeded, violated = imagined_outcomes(
        policy, imagined, plan.starts, settings.episodes, plan.steps, settings.seed
    )
    metrics = {"imagined/success": float(succeeded.mean()), "imagined/episodes": len(succeeded)}
    if imagined.spec.cost_channels:
        metrics["imagined/unsafe"] = float(violated.any(axis=1).mean())
    if real:
        player = Player("policy", "", policy, plan.steps, plan.seen_scenes)
        score = measure(real, player, settings.seed, settings.episodes)
        metrics |= {
            "measured/success": score.success,
            "measured/unsafe": score.unsafe,
            "measured/episodes": score.episodes,
            "measured/channels": len(score.violations),
        }
    return metrics


def report_evaluation(
    metrics: dict[str, float], iteration: int, constrained: bool, monitor: Monitor
) -> None:
    sources = [source for source in ("imagined", "measured") if f"{source}/success" in metrics]
    scores = [
        f"{by} {metrics[f'{by}/success']:.0%} of {metrics[f'{by}/episodes']}" for by in sources
    ]
    message = f"Success after {iteration} iterations: {', '.join(scores)}."
    if constrained:
        watched = [by for by in sources if metrics.get(f"{by}/channels", 1)]
        rates = [f"{by} {metrics[f'{by}/unsafe']:.0%}" for by in watched]
        message += f" Unsafe: {', '.join(rates)}."
    monitor.info(message)
    gap = metrics["imagined/success"] - metrics["measured/success"] if "measured" in sources else 0
    if gap > WORRYING_GAP:
        monitor.warn(
            f"Imagined success is {100 * gap:.0f} points above measured success. "
            "The policy may be exploiting the world model."
        )
