"""Real simulators behind the batched `Env` interface."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Observation, Scene, Step
from oneiro.envs.crew import Crew
from oneiro.envs.handle import Report
from oneiro.envs.kind import EnvKind
from oneiro.envs.workers import Workers


class RealEnv:
    """An episode ends with the chunk in which it succeeds, or at the step limit."""

    def __init__(self, kind: EnvKind, cameras: Sequence[str] = (), workers: int = 1) -> None:
        self.kind, self.max_steps = kind, kind.max_steps
        self.spec = kind.spec.with_cameras(cameras, kind.name)
        self.recording = False
        assert kind.make_simulator is not None
        self._workers = Workers(partial(Crew, kind.make_simulator, self.spec.cameras), workers)
        self._scenes: list[Scene] = []
        self._live: list[int] = []
        self._elapsed = 0

    def reset(
        self, starts: Sequence[Scene], group_size: int = 1, seed: int = 0
    ) -> Observation[np.ndarray]:
        self._scenes = [scene for scene in starts for _ in range(group_size)]
        self._live, self._elapsed = list(range(len(self._scenes))), 0
        reports = self._workers.call("reset", dict(enumerate(self._scenes)))
        return _observe(self._live, reports, np.ones(len(self._live), bool))

    def step(self, actions: np.ndarray) -> Step[np.ndarray]:
        actions = np.asarray(actions)[:, : self.max_steps - self._elapsed]
        for row, chunk in zip(self._live, actions, strict=True):
            if not np.isfinite(chunk).all():
                raise OneiroError(
                    f"The policy gave a NaN or infinite action in episode "
                    f"{self._scenes[row].number}. Use an earlier checkpoint."
                )
        chunks = dict(zip(self._live, actions, strict=True))
        reports = self._workers.call("step", chunks, self.recording)
        self._elapsed += actions.shape[1]

        def stacked(field: str) -> np.ndarray:
            return np.stack([getattr(reports[row], field) for row in self._live])

        success = stacked("success")
        done = success.any(axis=1) | (self._elapsed >= self.max_steps)
        step = Step(
            reward=(success & (success.cumsum(axis=1) == 1)).astype(np.float32),
            success=success,
            costs=stacked("violations").astype(np.float32),
            done=done,
            observation=_observe(self._live, reports, ~done),
            frames=stacked("frames") if self.recording else None,
            states=stacked("states") if self.recording else None,
        )
        self._live = step.observation.rows.tolist()
        return step

    def expert_actions(self, steps: int) -> np.ndarray:
        """[B, steps, D] for the live rows."""
        plans = self._workers.call("expert_actions", dict.fromkeys(self._live, steps))
        return np.stack([plans[row] for row in self._live])

    def close(self) -> None:
        self._workers.close()


def _observe(
    rows: list[int], reports: dict[int, Report], keep: np.ndarray
) -> Observation[np.ndarray]:
    kept = np.array(rows)[keep]
    return Observation(
        rows=kept,
        frames=np.stack([reports[row].frames[-1] for row in rows])[keep],
        state=np.stack([reports[row].states[-1] for row in rows])[keep],
        instructions=tuple(reports[row].instruction for row in kept),
    )
