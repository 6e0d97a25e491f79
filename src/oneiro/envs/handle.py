"""Driving one simulator by whole chunks, wherever it runs."""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Scene, Simulator


class SimulatorLostError(OneiroError):
    """The simulator died, stalled or broke, and its episode with it. A reset starts another."""

    def __init__(self, reason: str, output: str = "") -> None:
        shown = f" Its last output:\n{textwrap.indent(output, '    ')}" if output else ""
        super().__init__(reason + shown)
        self.reason, self.output = reason, output


class Report(NamedTuple):
    """After a reset or a chunk. K counts the steps that ran. N is K when recording, otherwise 1."""

    instruction: str
    frames: np.ndarray  # [N, V, H, W, 3], or [N, 0] for no cameras
    states: np.ndarray  # [N, S]
    success: np.ndarray  # [K]
    violations: np.ndarray  # [K, C]
    ended: bool = False
    """The simulator itself ended the episode."""
    rewards: np.ndarray | None = None
    """[K], from a simulator that has a reward of its own."""


class Flag(Protocol):
    """Such as a `threading.Event`."""

    def is_set(self) -> bool: ...


class Handle(Protocol):
    """One call at a time. Only the cameras that are asked for are rendered."""

    def reset(self, scene: Scene, cameras: Sequence[str]) -> Report: ...

    def run(
        self,
        actions: np.ndarray,
        cameras: Sequence[str],
        record: bool = False,
        cancel: Flag | None = None,
    ) -> Report:
        """Run [K, D] actions: fewer if the episode ends, or `cancel` is set after the first."""

    def expert_actions(self, steps: int) -> np.ndarray:
        """[steps, D]"""

    def query(self, name: str, /, **arguments: Any) -> Any:
        """Call one of the simulator's `queries`."""

    def close(self) -> None: ...


def require_action(action: np.ndarray, size: int, env: str) -> None:
    """For a simulator's `step`."""
    if action.shape != (size,):
        raise OneiroError(f"The actions of {env} have {size} numbers, not {action.size}.")


class Stepper:
    """The `Handle` of a simulator in this process."""

    def __init__(self, simulator: Simulator) -> None:
        self.simulator = simulator
        self._instruction: str | None = None

    def reset(self, scene: Scene, cameras: Sequence[str]) -> Report:
        self._instruction = None  # A reset that fails leaves no episode to go on with.
        self._instruction = self.simulator.reset(scene)
        return self._report([self._observe(cameras)], [], [], [])

    def run(
        self,
        actions: np.ndarray,
        cameras: Sequence[str],
        record: bool = False,
        cancel: Flag | None = None,
    ) -> Report:
        self._require_episode()
        # MuJoCo only warns of a NaN, and then quietly resets the scene.
        if actions.ndim != 2 or not len(actions) or not np.isfinite(actions).all():
            raise OneiroError("Actions must be one or more rows of finite numbers.")
        observations, success, violations, rewards = [], [], [], []
        for step, action in enumerate(actions, start=1):
            succeeded, flags = self.simulator.step(action)
            success.append(succeeded)
            violations.append(flags)
            if (reward := getattr(self.simulator, "reward", None)) is not None:
                rewards.append(reward)
            last = step == len(actions) or self._ended or (cancel is not None and cancel.is_set())
            if record or last:  # Rendering is most of a step's cost.
                observations.append(self._observe(cameras))
            if last:
                break
        return self._report(observations, success, violations, rewards)

    def expert_actions(self, steps: int) -> np.ndarray:
        self._require_episode()
        return self.simulator.expert_actions(steps)

    def query(self, name: str, /, **arguments: Any) -> Any:
        queries = getattr(self.simulator, "queries", {})
        if name not in queries:
            known = ", ".join(queries) or "nothing further"
            raise OneiroError(f"This simulator does not answer '{name:.60}'. It answers: {known}.")
        self._require_episode()
        try:
            inspect.signature(queries[name]).bind(**arguments)
        except TypeError as error:
            raise OneiroError(f"The arguments do not fit '{name}': {error}.") from None
        return queries[name](**arguments)

    def close(self) -> None:
        pass

    @property
    def _ended(self) -> bool:
        return bool(getattr(self.simulator, "ended", False))

    def _require_episode(self) -> None:
        if self._instruction is None:
            raise OneiroError("No episode has begun. Reset first.")

    def _observe(self, cameras: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        frames = np.array([self.simulator.render(name) for name in cameras], np.uint8)
        return frames, self.simulator.state()

    def _report(
        self,
        observations: list[tuple[np.ndarray, np.ndarray]],
        success: list[bool],
        violations: list[np.ndarray],
        rewards: list[float],
    ) -> Report:
        assert self._instruction is not None
        frames, states = (np.stack(part) for part in zip(*observations, strict=True))
        flags = np.array(success, bool), np.array(violations, bool)
        own_rewards = np.array(rewards, np.float32) if rewards else None
        return Report(self._instruction, frames, states, *flags, self._ended, own_rewards)
