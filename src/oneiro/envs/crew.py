"""The simulators that one process runs, each playing one row of a batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from oneiro.core.interfaces import Scene, Simulator
from oneiro.envs.handle import Report, Stepper


class Crew:
    """Every method takes and returns one entry for each row that it is asked about."""

    def __init__(self, make_simulator: Callable[[], Simulator]) -> None:
        self._make_simulator = make_simulator
        self._steppers: dict[int, Stepper] = {}

    def reset(self, scenes: dict[int, Scene], cameras: Sequence[str]) -> dict[int, Report]:
        for row in scenes.keys() - self._steppers.keys():
            self._steppers[row] = Stepper(self._make_simulator())
        return {row: self._steppers[row].reset(scenes[row], cameras) for row in scenes}

    def run(
        self, chunks: dict[int, np.ndarray], cameras: Sequence[str], record: bool
    ) -> dict[int, Report]:
        return {row: self._steppers[row].run(chunks[row], cameras, record) for row in chunks}

    def expert_actions(self, steps: dict[int, int]) -> dict[int, np.ndarray]:
        return {row: self._steppers[row].expert_actions(count) for row, count in steps.items()}
