"""The periodic evaluation, without exploration: in imagination, and if asked in real episodes."""

from __future__ import annotations

from typing import Any

from oneiro.algorithms.grpo.plan import Plan
from oneiro.core.interfaces import Env, Policy
from oneiro.envs.real import RealEnv
from oneiro.evaluation.model_based.video import imagined_outcomes
from oneiro.evaluation.real.measure import measure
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
