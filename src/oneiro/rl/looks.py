"""Looking at the policy without exploration: in imagination, and if asked in real episodes."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch

from oneiro.backend.noise import SceneNoise
from oneiro.core.interfaces import Env, Observation, Policy
from oneiro.envs.real import RealEnv
from oneiro.evaluation.measure import SCENES_PER_BATCH, measure
from oneiro.rl.plan import Plan
from oneiro.rollout.actors import Player
from oneiro.rollout.loop import narrow, roll_out


def look(
    policy: Policy, plan: Plan, imagined: Env[Any, Any], real: RealEnv | None
) -> dict[str, float]:
    settings, pool = plan.settings.eval, plan.starts.initial
    chosen = pool[:: max(1, len(pool) // settings.episodes)][: settings.episodes]
    successes = 0

    def act(noise: SceneNoise, seen: Observation[Any]) -> np.ndarray:
        return policy.act(narrow(seen, imagined.spec, policy.spec), noise)[:, : plan.steps]

    for batch in np.array_split(chosen, -(-len(chosen) // SCENES_PER_BATCH)):
        first = imagined.reset(plan.starts.take(batch), seed=settings.seed)
        noise = SceneNoise([(settings.seed, int(number)) for number in batch])
        transitions = roll_out(imagined, first, partial(act, noise))
        successes += sum(int(torch.any(step.success, dim=1).sum()) for _, _, step in transitions)
    metrics = {"imagined/success": successes / len(chosen), "imagined/episodes": len(chosen)}
    if real:
        player = Player("policy", "", policy, plan.steps)
        score, _ = measure(real, player, settings.seed, settings.episodes)
        metrics |= {
            "measured/success": score.success,
            "measured/unsafe": score.unsafe,
            "measured/episodes": score.episodes,
        }
    return metrics
