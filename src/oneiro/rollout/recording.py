"""Playing real scenes and keeping what happened."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Observation, Scene
from oneiro.data.episode import Episode
from oneiro.envs.handle import SimulatorLostError
from oneiro.envs.real import RealEnv
from oneiro.rollout.loop import Actor, Transition, roll_out

Follower = Callable[[Observation[np.ndarray], Iterator[Transition]], Iterator[Transition]]
"""Given the first observation, it watches the chunks as they are played and passes them on."""


class CutShortError(OneiroError):
    """A simulator was lost. `finished` holds the batch's episodes that had ended, by row."""

    def __init__(self, message: str, finished: dict[int, Episode]) -> None:
        super().__init__(message)
        self.finished = finished


def play(
    env: RealEnv,
    scenes: Sequence[Scene],
    act: Actor,
    record: bool,
    follow: Follower | None = None,
    every: int = 1,
) -> list[Episode]:
    """One episode for each scene. Unless `record` is set, its frames and states are left empty.

    `every` may be the policy's chunk. Only what the policy was shown is then rendered and kept.
    """
    env.recording = record and every == 1
    finished: dict[int, Episode] = {}
    try:
        first = env.reset(scenes)
        assert first.state is not None
        parts: list[dict[str, list[np.ndarray]]] = [
            {"frames": [first.frames[[row]]], "states": [first.state[[row]]]} for row in first.rows
        ]
        transitions = roll_out(env, first, act)
        for observation, actions, step in follow(first, transitions) if follow else transitions:
            chunk = {"actions": actions, "success": step.success, "violations": step.costs > 0}
            if env.recording:
                chunk |= {"frames": step.frames, "states": step.states}
            if step.dense_reward is not None:
                chunk["rewards"] = step.dense_reward
            for position, row in enumerate(observation.rows.tolist()):
                for name, values in chunk.items():
                    parts[row].setdefault(name, []).append(values[position])
                if step.done[position]:
                    length, instruction = env.lengths[row], first.instructions[row]
                    observed = every if record else 0
                    finished[row] = _episode(parts[row], length, observed, instruction, scenes[row])
                    parts[row].clear()
            if every == 1:
                continue
            for position, row in enumerate(step.observation.rows):
                if env.lengths[row] % every == 0:
                    parts[row]["frames"].append(step.observation.frames[[position]])
                    parts[row]["states"].append(np.asarray(step.observation.state)[[position]])
    except SimulatorLostError as error:
        raise CutShortError(str(error), finished) from None
    return [finished[row] for row in range(len(scenes))]


def _episode(
    part: dict[str, list[np.ndarray]], length: int, every: int, instruction: str, scene: Scene
) -> Episode:
    """`part` holds the pieces of each field. An `every` of 0 keeps no frames or states."""
    fields = {name: np.concatenate(values) for name, values in part.items()}
    # LeRobot has one row for each action, so the frame after the last action has no place.
    count = -(-length // every) if every else 0
    frames = fields.pop("frames")[:count]
    fields["states"] = fields["states"].repeat(every, axis=0)
    by_step: dict[str, Any] = {name: values[:length] for name, values in fields.items()}
    return Episode(instruction, frames, scene=scene, **by_step)
