"""The one loop that runs a policy in an environment, real or imagined."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from oneiro.core.interfaces import Env, Observation, Step
from oneiro.core.interrupts import stop_if_asked
from oneiro.core.spec import Spec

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


def narrow(observation: Observation[Any], offered: Spec, needed: Spec) -> Observation[Any]:
    """Keep only what a policy has declared: its cameras, in its order, and perhaps the state."""
    frames = observation.frames
    if needed.cameras != offered.cameras:
        frames = frames[:, offered.views(needed.cameras)]
    return replace(observation, frames=frames, state=observation.state if needed.state else None)
