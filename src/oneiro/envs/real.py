"""Real simulators behind the batched `Env` interface."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Observation, Scene, Step
from oneiro.core.monitor import SILENT, Monitor
from oneiro.envs.handle import Report
from oneiro.envs.kind import EnvKind
from oneiro.envs.vector import VectorEnv
from oneiro.envs.worker import Worker
from oneiro.envs.worker_pool import SharedProcesses, WorkerPool


class RealEnv:
    """An episode ends with the chunk in which it succeeds, at its limit, or when its env says so.

    A row that ends inside a chunk is padded to the chunk's end; `lengths` has its true steps.
    """

    def __init__(
        self,
        kind: EnvKind,
        cameras: Sequence[str] = (),
        workers: int = 1,
        monitor: Monitor = SILENT,
    ) -> None:
        self.kind, self.max_steps = kind, kind.max_steps
        self.spec = kind.spec.with_cameras(cameras, kind.name)
        self.recording = False
        self.history = 1
        """The consecutive steps that an observation covers, for a policy that reads several."""
        self.capacity: int | None = None
        """The most rows in a batch, where each needs a process of its own."""
        self.lengths: list[int] = []
        self.surveying = False
        """Whether a reset is drawn by every camera, so that `first_seen` can tell scenes apart."""
        self.first_seen: Observation[np.ndarray] | None = None
        self._workers: Worker | WorkerPool | SharedProcesses | VectorEnv
        if make := kind.make_simulator:
            self._workers = Worker(make) if workers == 1 else WorkerPool(make, workers)
        elif kind.launch and kind.launch.shared:
            self._workers = SharedProcesses(kind.launch, workers)
        else:
            self._workers, self.capacity = VectorEnv(kind, workers, monitor), workers
        self._scenes: list[Scene] = []
        self._live: list[int] = []
        self._latest: Observation[np.ndarray]

    def look_through(self, cameras: Sequence[str]) -> None:
        """Render only these from the next reset on. Here no names means no frames."""
        named = self.kind.spec.with_cameras(cameras, self.kind.name)
        self.spec = named if cameras else replace(named, cameras=())

    def split(self) -> list[RealEnv]:
        """Envs that threads may step side by side, one for each row that has its own process."""
        if not isinstance(self._workers, VectorEnv):
            return [self]
        parts = []
        for worker in self._workers.split():
            parts.append(part := copy.copy(self))
            part._workers, part.capacity = worker, 1
        return parts

    def reset(
        self, starts: Sequence[Scene], group_size: int = 1, seed: int = 0
    ) -> Observation[np.ndarray]:
        self._scenes = [scene for scene in starts for _ in range(group_size)]
        self._live, self.lengths = list(range(len(self._scenes))), [0] * len(self._scenes)
        self._horizons = [self.kind.horizon(scene) for scene in self._scenes]
        drawn = self.kind.spec.cameras if self.surveying else self.spec.cameras
        reports = self._workers.call("reset", dict(enumerate(self._scenes)), drawn)
        self.first_seen = seen = _observe(self._live, reports)
        views = [drawn.index(camera) for camera in self.spec.cameras]
        self._latest = replace(seen, frames=seen.frames[:, views])
        return self._latest

    def step(self, actions: np.ndarray) -> Step[np.ndarray]:
        chunks = {
            row: chunk[: self._horizons[row] - self.lengths[row]]
            for row, chunk in zip(self._live, np.asarray(actions), strict=True)
        }
        for row, chunk in chunks.items():
            if not np.isfinite(chunk).all():
                raise OneiroError(
                    f"The policy gave a NaN or infinite action in episode "
                    f"{self._scenes[row].number}. Use an earlier checkpoint."
                )
        every_frame = self.recording or self.history > 1
        reports = self._workers.call("run", chunks, self.spec.cameras, every_frame)
        steps = max(len(report.success) for report in reports.values())
        for row in self._live:
            self.lengths[row] += len(reports[row].success)

        def stacked(field: str) -> np.ndarray:
            return np.stack([_padded(getattr(reports[row], field), steps) for row in self._live])

        success = stacked("success")
        over = [reports[row].ended or self.lengths[row] >= self._horizons[row] for row in chunks]
        done = success.any(axis=1) | np.array(over)
        rewarded = all(report.rewards is not None for report in reports.values())
        observation = _kept(_observe(self._live, reports), ~done)
        if self.history > 1 and not done.all():
            observation = replace(observation, earlier=self._earlier(reports, ~done))
        step = Step(
            reward=(success & (success.cumsum(axis=1) == 1)).astype(np.float32),
            success=success,
            costs=stacked("violations").astype(np.float32),
            done=done,
            observation=observation,
            frames=stacked("frames") if self.recording else None,
            states=stacked("states") if self.recording else None,
            dense_reward=stacked("rewards") if rewarded else None,
        )
        self._live, self._latest = observation.rows.tolist(), observation
        return step

    def _earlier(
        self, reports: dict[int, Report], keep: np.ndarray
    ) -> tuple[Observation[np.ndarray], ...]:
        """The rows that go on have run the whole chunk, which may be shorter than the history."""
        rows, back = self._latest.rows[keep].tolist(), self.history - 1
        steps = len(reports[rows[0]].frames)
        before = [_kept(moment, keep) for moment in (*self._latest.earlier, self._latest)]
        within = [_observe(rows, reports, step) for step in range(steps - 1)[-back:]]
        return (*before, *within)[-back:]

    def expert_actions(self, steps: int) -> np.ndarray:
        """[B, steps, D] for the live rows; fewer steps where the expert cannot look ahead."""
        plans = self._workers.call("expert_actions", dict.fromkeys(self._live, steps))
        return np.stack([plans[row] for row in self._live])

    def close(self) -> None:
        self._workers.close()


def _padded(values: np.ndarray, steps: int) -> np.ndarray:
    """With its last entry."""
    return values if len(values) == steps else values.take(range(steps), axis=0, mode="clip")


def _kept(seen: Observation[np.ndarray], keep: np.ndarray) -> Observation[np.ndarray]:
    assert seen.state is not None
    instructions = tuple(compress(seen.instructions, keep))
    return Observation(seen.rows[keep], seen.frames[keep], seen.state[keep], instructions)


def _observe(
    rows: list[int], reports: dict[int, Report], step: int = -1
) -> Observation[np.ndarray]:
    return Observation(
        rows=np.array(rows),
        frames=np.stack([reports[row].frames[step] for row in rows]),
        state=np.stack([reports[row].states[step] for row in rows]),
        instructions=tuple(reports[row].instruction for row in rows),
    )
