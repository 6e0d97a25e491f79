"""The simulators that one process runs, each playing one row of a batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from oneiro.core.interfaces import Scene, Simulator


class RowReport(NamedTuple):
    """One row after a reset or a chunk. N is K when recording, and otherwise 1: the last."""

    instruction: str
    frames: np.ndarray  # [N, V, H, W, 3]
    states: np.ndarray  # [N, S]
    success: np.ndarray  # [K]
    violations: np.ndarray  # [K, C]


class Crew:
    """Every method takes and returns one entry for each row that it is asked about."""

    def __init__(self, make_simulator: Callable[[], Simulator], cameras: tuple[str, ...]) -> None:
        self._make_simulator, self._cameras = make_simulator, cameras
        self._simulators: dict[int, Simulator] = {}
        self._instructions: dict[int, str] = {}

    def reset(self, scenes: dict[int, Scene]) -> dict[int, RowReport]:
        reports = {}
        for row, scene in scenes.items():
            if row not in self._simulators:
                self._simulators[row] = self._make_simulator()
            self._instructions[row] = self._simulators[row].reset(scene)
            reports[row] = self._report(row, [self._look(row)], [], [])
        return reports

    def step(self, chunks: dict[int, np.ndarray], record: bool) -> dict[int, RowReport]:
        reports = {}
        for row, actions in chunks.items():
            looks, success, violations = [], [], []
            for step, action in enumerate(actions, start=1):
                succeeded, flags = self._simulators[row].step(action)
                success.append(succeeded)
                violations.append(flags)
                if record or step == len(actions):  # Rendering is most of a step's cost.
                    looks.append(self._look(row))
            reports[row] = self._report(row, looks, success, violations)
        return reports

    def expert_actions(self, steps: dict[int, int]) -> dict[int, np.ndarray]:
        return {row: self._simulators[row].expert_actions(count) for row, count in steps.items()}

    def _look(self, row: int) -> tuple[np.ndarray, np.ndarray]:
        simulator = self._simulators[row]
        return np.array([simulator.render(name) for name in self._cameras]), simulator.state()

    def _report(
        self,
        row: int,
        looks: list[tuple[np.ndarray, np.ndarray]],
        success: list[bool],
        violations: list[np.ndarray],
    ) -> RowReport:
        frames, states = (np.stack(part) for part in zip(*looks, strict=True))
        return RowReport(
            self._instructions[row], frames, states, np.array(success), np.array(violations)
        )
