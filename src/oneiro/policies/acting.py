"""Playing a batch of episodes with any policy."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import EpisodicPolicy, Observation, Policy, Scene


class History:
    """For a caller that has an observation at every step of one episode, as a robot has.

    Pass each through `add`, also those within a chunk, and give the policy what comes back.
    """

    def __init__(self, steps: int) -> None:
        """`steps` is the `history` of a `FrozenPolicy`."""
        self._earlier: deque[Observation[Any]] = deque(maxlen=steps - 1)

    def add(self, observation: Observation[Any]) -> Observation[Any]:
        whole = replace(observation, earlier=tuple(self._earlier))
        self._earlier.append(observation)
        return whole


def require_earlier(
    observation: Observation[Any], history: int, calls: int, policy: object
) -> None:
    """Without them the policy would take the robot to be standing still, and act all the same.

    A caller may run only part of a chunk, so each of the episode's `calls` so far is one step.
    """
    if len(observation.earlier) < min(history - 1, calls):
        raise OneiroError(
            f"{policy} reads the observations of {history} consecutive steps. Give it those of "
            f"the {history - 1} before each call, as `earlier`."
        )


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
