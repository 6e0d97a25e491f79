"""The simulators that one process runs, each playing one row of a batch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from oneiro.core.interfaces import Scene, Simulator
from oneiro.envs.handle import Report, Stepper


class Worker:
    """Every method takes and returns one entry for each row that it is asked about."""

    def __init__(self, make_simulator: Callable[[], Simulator]) -> None:
        self._make_simulator = make_simulator
        self._steppers: dict[int, Stepper] = {}

    def call(self, method: str, by_row: dict[int, Any], *arguments: Any) -> dict[int, Any]:
        """`method` is `reset`, `run` or `expert_actions`."""
        return dict(getattr(self, method)(by_row, *arguments))

    def close(self) -> None:
        pass

    def reset(self, scenes: dict[int, Scene], cameras: Sequence[str]) -> dict[int, Report]:
        for row in scenes.keys() - self._steppers.keys():
            self._steppers[row] = Stepper(self._make_simulator())
        reports = {row: self._steppers[row].reset(scenes[row], ()) for row in scenes}
        return self._with_frames(reports, cameras)

    def run(
        self, chunks: dict[int, np.ndarray], cameras: Sequence[str], record: bool
    ) -> dict[int, Report]:
        if record and any(len(chunk) > 1 for chunk in chunks.values()):
            return {row: self._steppers[row].run(chunks[row], cameras, record) for row in chunks}
        reports = {row: self._steppers[row].run(chunks[row], ()) for row in chunks}
        return self._with_frames(reports, cameras)

    def expert_actions(self, steps: dict[int, int]) -> dict[int, np.ndarray]:
        return {row: self._steppers[row].expert_actions(count) for row, count in steps.items()}

    def _with_frames(self, reports: dict[int, Report], cameras: Sequence[str]) -> dict[int, Report]:
        """Rendered last, so that a simulator may draw all rows in one go."""
        if not (reports and cameras):
            return reports
        simulators = [self._steppers[row].simulator for row in reports]
        frames = getattr(simulators[0], "render_together", _render_each)(simulators, cameras)
        return {
            row: report._replace(frames=own[None])
            for (row, report), own in zip(reports.items(), frames, strict=True)
        }


def _render_each(simulators: Sequence[Simulator], cameras: Sequence[str]) -> np.ndarray:
    """[simulators, V, H, W, 3]"""
    return np.array([[one.render(name) for name in cameras] for one in simulators], np.uint8)
