"""Playing real scenes and keeping what happened."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from oneiro.core.interfaces import Observation, Scene
from oneiro.envs.real import RealEnv
from oneiro.episodes.episode import Episode
from oneiro.rollout.loop import Actor, Transition, roll_out

Follower = Callable[[Observation[np.ndarray], Iterator[Transition]], Iterator[Transition]]
"""Given the first observation, it watches the chunks as they are played and passes them on."""


def play(
    env: RealEnv, scenes: Sequence[Scene], act: Actor, record: bool, follow: Follower | None = None
) -> list[Episode]:
    """One episode for each scene. Unless `record` is set, its frames and states are left empty."""
    env.recording = record
    first = env.reset(scenes)
    assert first.state is not None
    parts: list[dict[str, list[np.ndarray]]] = [
        {"frames": [first.frames[[row]]], "states": [first.state[[row]]]} for row in first.rows
    ]
    transitions = roll_out(env, first, act)
    for observation, actions, step in follow(first, transitions) if follow else transitions:
        chunk = {"actions": actions, "success": step.success, "violations": step.costs > 0}
        if record:
            chunk |= {"frames": step.frames, "states": step.states}
        for position, row in enumerate(observation.rows):
            for name, values in chunk.items():
                parts[row].setdefault(name, []).append(values[position])

    episodes = []
    for scene, instruction, part in zip(scenes, first.instructions, parts, strict=True):
        whole = {name: np.concatenate(values) for name, values in part.items()}
        # LeRobot has one row for each action, so the frame after the last action has no place.
        frames, states = whole["frames"][:-1], whole["states"][:-1]
        outcome = whole["actions"], whole["success"], whole["violations"]
        episodes.append(Episode(instruction, frames, states, *outcome, scene))
    return episodes
