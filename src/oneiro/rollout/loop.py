"""The one loop that runs a policy in an environment, real or imagined."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from oneiro.core.interfaces import Env, Observation, Step
from oneiro.core.interrupts import stop_if_asked

Actor = Callable[[Observation[Any]], Any]
"""Gives [B, K, D] actions for an observation."""


class Transition(NamedTuple):
    observation: Observation[Any]
    actions: Any
    step: Step[Any]


def roll_out(env: Env[Any, Any], first: Observation[Any], act: Actor) -> Iterator[Transition]:
    """Yield each chunk, until every row has finished."""
    observation = first
    while len(observation.rows):
        stop_if_asked()
        actions = act(observation)
        step = env.step(actions)
        yield Transition(observation, actions[:, : step.reward.shape[1]], step)
        observation = step.observation
