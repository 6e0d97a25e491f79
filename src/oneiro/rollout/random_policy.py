"""`--policy random`: something to record with, in an env that has no expert."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from oneiro.core.interfaces import Observation, Scene
from oneiro.core.spec import Spec
from oneiro.rollout.loop import Actor

# The standard deviation of a target's walk after one second, where its range spans -1 to 1.
WALK = 0.25
# Apart from the streams of a scene's layout and of its exploration noise.
STREAM = 2**31


def random_actor(spec: Spec, scenes: Sequence[Scene], chunk: int) -> Actor:
    """Deltas and grippers are uniform. Other targets walk from the robot's pose, and never jump."""
    action, generators = spec.action, [np.random.default_rng([*s, STREAM]) for s in scenes]
    walks, stride = action.is_absolute & ~action.is_gripper, WALK * action.scale / spec.fps**0.5
    latest: dict[int, np.ndarray] = {}

    def draw(row: int) -> np.ndarray:
        walked = action.nudged(latest[row], generators[row].normal(0, stride))
        latest[row] = np.where(walks, walked, generators[row].uniform(action.low, action.high))
        return latest[row]

    def act(observation: Observation[Any]) -> np.ndarray:
        rows = observation.rows.tolist()
        for row, state in zip(rows, np.asarray(observation.state), strict=True):
            pose = action.holding(spec.state, state)
            latest.setdefault(row, np.array(action.rest) if pose is None else pose)
        return np.array([[draw(row) for _ in range(chunk)] for row in rows], np.float32)

    return act
