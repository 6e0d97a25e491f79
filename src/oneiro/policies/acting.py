"""Playing a batch of episodes with any policy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import EpisodicPolicy, Observation, Policy, Scene


def episode_actor(
    policy: Policy, scenes: Sequence[Scene], chunk: int
) -> Callable[[Observation[Any]], np.ndarray]:
    """A policy that draws noise gets its scene's, so the same frames give the same actions."""
    if isinstance(policy, EpisodicPolicy):
        return policy.actor(scenes, chunk)
    from oneiro.backend.noise import SceneNoise  # A server's client needs no torch.

    noise = SceneNoise(scenes)
    return lambda observation: policy.act(observation, noise)[:, :chunk]


def exploring_actor(
    policy: Policy, name: str, scenes: Sequence[Scene], chunk: int, exploration: float
) -> Callable[[Observation[Any]], np.ndarray]:
    from oneiro.backend.noise import SceneNoise
    from oneiro.policies.base import TrainablePolicy

    if not isinstance(policy, TrainablePolicy):
        raise OneiroError(
            f"--exploration needs a local policy that samples, and {name} is not one."
        )
    policy.exploration, noise = exploration, SceneNoise(scenes)
    return lambda observation: policy.sample(observation, chunk, noise)[0].cpu().numpy()
