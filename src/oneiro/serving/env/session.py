"""One session's simulator: its episode, the rules of stepping, and its step records."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Scene
from oneiro.envs.handle import Handle, Report, SimulatorLostError
from oneiro.envs.kind import EnvKind
from oneiro.wire.arrays import MIB

if TYPE_CHECKING:
    from oneiro.data.steps.episode import EpisodeWriter
    from oneiro.data.steps.folder import Outcome
    from oneiro.data.steps.recorder import Recorder

MAX_CHUNK = 1024
MAX_FRAME_BYTES = 256 * MIB


@dataclass
class Episode:
    instruction: str
    limit: int
    cameras: tuple[str, ...]
    """Those of its record."""
    endless: bool
    """It may be stepped past its success and its limit."""
    writer: EpisodeWriter | None
    steps: int = 0
    succeeded: bool = False
    over: str = ""
    """Why it can be stepped no further."""


class EnvSession:
    """For one thread at a time, except `kill`."""

    def __init__(self, label: str, recorder: Recorder | None) -> None:
        self.cancelled = threading.Event()
        """That of the call under way."""
        self.resets = 0
        self.main_image: np.ndarray | None = None
        self._label, self._recorder = label, recorder
        self._kind: EnvKind | None = None
        self._handle: Handle | None = None
        self._episode: Episode | None = None
        self._killed_as: Outcome | None = None

    @property
    def recording(self) -> bool:
        return self._recorder is not None

    @property
    def episode(self) -> Episode:
        if self._episode is None:
            raise OneiroError("No episode has begun. Reset first.")
        return self._episode

    def reset(
        self, kind: EnvKind, scene: Scene, cameras: Sequence[str], limit: int, endless: bool = False
    ) -> Report:
        self.end("abandoned")
        if kind is not self._kind:
            self.close()
            self._kind, self._handle = kind, kind.open()
        self._episode, self._killed_as, began = None, None, time.perf_counter()
        with self._simulator() as handle:
            report = handle.reset(scene, cameras)
        seconds, spec, writer = time.perf_counter() - began, kind.spec, None
        if self._recorder:
            writer = self._recorder.begin(
                env=kind.task(scene).name,
                label=f"{self._label}, seed {scene.seed}, scene {scene.number}",
                instruction=report.instruction,
                cameras=cameras,
                fps=spec.fps,
                state_names=spec.state,
                action_names=spec.action.names,
            )
            writer.add("reset", frames=report.frames, state=report.states[-1], seconds=seconds)
        self._episode = Episode(report.instruction, limit, tuple(cameras), endless, writer)
        self.resets += 1
        return report

    def run(
        self, command: str, actions: np.ndarray, cameras: Sequence[str], every_frame: bool = False
    ) -> Report:
        """Checked [K, D] actions. They all run, even past a success, unless they are cancelled."""
        episode, began = self.episode, time.perf_counter()
        if episode.over:
            raise OneiroError(f"The episode {episode.over}. Reset before stepping again.")
        assert self._kind is not None
        spec = self._kind.spec
        # A record shows the cameras of the reset, though the client may now want fewer.
        recorded = episode.writer and cameras and set(cameras) <= set(episode.cameras)
        drawn = episode.cameras if recorded else cameras
        frame_bytes = len(drawn) * spec.height * spec.width * 3 if every_frame else 0
        most = min(MAX_CHUNK, max(1, MAX_FRAME_BYTES // max(1, frame_bytes)))
        if len(actions) > most:
            raise OneiroError(f"The chunk has {len(actions)} actions. Send at most {most} at once.")
        with self._simulator() as handle:
            report = handle.run(actions, drawn, every_frame, self.cancelled)
        episode.steps += len(report.success)
        episode.succeeded |= bool(report.success.any())
        out_of_steps = episode.steps >= episode.limit
        if episode.writer:
            episode.writer.add(
                command,
                frames=report.frames if recorded else None,
                state=report.states[-1],
                actions=actions[: len(report.success)],
                success=bool(report.success.any()),
                truncated=out_of_steps,
                violations=self.violated(report),
                seconds=time.perf_counter() - began,
            )
        if report.ended or (not episode.endless and (episode.succeeded or out_of_steps)):
            self.end("failure")
        return report._replace(frames=report.frames[:, [drawn.index(name) for name in cameras]])

    def violated(self, report: Report) -> list[str]:
        assert self._kind is not None
        channels = zip(self._kind.spec.cost_channels, report.violations.T, strict=True)
        return [name for name, flags in channels if flags.any()]

    def expert_actions(self, steps: int) -> np.ndarray:
        with self._simulator() as handle:
            return handle.expert_actions(steps)

    def query(self, name: str, /, **arguments: Any) -> Any:
        with self._simulator() as handle:
            return handle.query(name, **arguments)

    def end(self, outcome: Outcome, reason: str = "") -> None:
        """`outcome` is for an episode that has neither succeeded nor used up its steps."""
        episode = self._episode
        if episode is None or episode.over:
            return
        if episode.succeeded:
            outcome, episode.over = "success", "has ended in success"
        elif episode.steps >= episode.limit:
            outcome = "failure"
            episode.over = f"has ended at its limit of {episode.limit} steps (--max-episode-steps)"
        else:
            episode.over = "has ended" if outcome == "failure" else f"was {outcome}"
        if episode.writer:
            episode.writer.finish(outcome, reason)

    def kill(self, outcome: Outcome) -> None:
        """From any thread. The call under way fails, and its episode ends with `outcome`."""
        self._killed_as = outcome
        if handle := self._handle:
            handle.close()

    def close(self) -> None:
        """A later reset starts another simulator."""
        self.end("abandoned")
        if self._handle:
            self._handle.close()
        self._kind = self._handle = self._episode = self.main_image = None

    @contextmanager
    def _simulator(self) -> Iterator[Handle]:
        if self._handle is None:
            raise OneiroError("No episode has begun. Reset first.")
        try:
            yield self._handle
        except SimulatorLostError as error:
            if self._killed_as is None:
                self.end("lost", error.reason)
                raise
            self.end(self._killed_as)
            raise OneiroError("The call was cancelled, and its episode with it.") from None
