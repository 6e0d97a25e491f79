"""From one robot's observations to its actions, a control step at a time."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from oneiro.backend.device import pick_device
from oneiro.backend.noise import derive_seed
from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Observation, Policy, Scene
from oneiro.core.limits import MotionLimits
from oneiro.core.spec import CAMERA_PREFIX, Spec
from oneiro.data import layout
from oneiro.data.instructions import task_key
from oneiro.data.media import scaled
from oneiro.policies.acting import History, episode_actor
from oneiro.policies.folders import own_config
from oneiro.policies.frozen import find_base
from oneiro.policies.residual.correction import Correction
from oneiro.robot.session import PLAYER, Session

Reading = Mapping[str, np.ndarray]
"""One step's [H, W, 3] pictures and [S] state, under a dataset's keys."""


@dataclass(frozen=True)
class Player:
    spec: Spec
    base: Policy
    history: int
    chunk: int
    limits: MotionLimits | None = None
    """None for a trial's baseline, which runs just as it would without Oneiro."""
    correction: Correction | None = None
    exploration: float = 0.0
    instructions: tuple[str, ...] = ()
    """Those that the residual was trained on."""


def load_players(session: Session, folder: Path, device: str) -> dict[str, Player]:
    """Each role's. They share one copy of the base."""
    frozen = find_base(session.base, folder, session.spec)
    base = Player(session.spec, frozen.load(device), frozen.history, frozen.chunk)
    new = replace(base, chunk=session.chunk, limits=session.limits, exploration=session.exploration)
    if session.residual:
        residual = folder / session.residual
        if not (config := own_config(residual)) or not config.residual:
            raise OneiroError(f"{residual} is no residual. Restore it, or copy the run again.")
        correction = Correction(config, residual, pick_device(device))
        new = replace(new, correction=correction, instructions=config.residual.instructions)
    return {"baseline": base, "new": new} if session.schedule else {PLAYER: new}


class Controller:
    """One episode of a player."""

    proposal: np.ndarray
    """[chunk, D] what the base gave at its latest call."""

    def __init__(self, player: Player, scene: Scene, task: str) -> None:
        _require_known(task, player.instructions)
        self._player, self._task, self._steps = player, task, 0
        self._propose = episode_actor(player.base, [scene], player.chunk)
        self._generator = np.random.default_rng(derive_seed(scene.seed, "explore", scene.number))
        self._noise = player.exploration * self._generator.random()
        self._history = History(player.history)
        self._actions: np.ndarray | None = None

    def step(self, reading: Reading) -> np.ndarray:
        """The [D] action to send."""
        player, place = self._player, self._steps % self._player.chunk
        _require_whole(reading, player.spec)
        if place == 0 or player.chunk - place < player.history:  # The base reads no others.
            observation = self._history.add(_observation(reading, player.spec, self._task))
            if place == 0:
                self._actions = self._next_chunk(observation)
        assert self._actions is not None
        self._steps += 1
        return self._actions[place]

    def _next_chunk(self, observation: Observation[np.ndarray]) -> np.ndarray:
        spec, limits, correction = self._player.spec, self._player.limits, self._player.correction
        proposed = self._propose(observation.narrowed(spec, self._player.base.spec))
        proposal = np.asarray(proposed, np.float32)  # [1, K, D]
        if not np.isfinite(proposal).all():
            raise OneiroError("The policy gave a NaN or infinite action, which was not sent.")
        self.proposal = proposal[0]
        if limits is None:
            return self.proposal
        bound = np.array(limits.bound)
        offset = self._generator.normal(0, self._noise * bound)
        if correction:
            offset = offset + correction(observation, proposal)[0]
        actions = spec.action.nudged(proposal, offset.clip(-bound, bound))
        previous = None if self._actions is None else self._actions[-1:]
        return limits.applied(spec, actions, observation.state, previous)[0]


def _require_known(task: str, instructions: tuple[str, ...]) -> None:
    """A residual of one task does not read its instruction."""
    known = set(map(task_key, instructions))
    if len(known) > 1 and task_key(task) not in known:
        choices = ", ".join(map(repr, instructions))
        raise OneiroError(f"The residual was not trained on {task!r}. Give as --task: {choices}.")


def _require_whole(reading: Reading, spec: Spec) -> None:
    for camera in spec.cameras:
        if np.ndim(reading.get(CAMERA_PREFIX + camera, 0)) != 3:
            raise OneiroError(f"The camera {camera} gave no picture. Check --robot.cameras.")
    if spec.state and np.shape(reading.get(layout.STATE, 0)) != (len(spec.state),):
        raise OneiroError(f"The robot's state is not {', '.join(spec.state)}. Check --robot.type.")
    if not np.isfinite(reading.get(layout.STATE, 0)).all():
        raise OneiroError("The robot's state is NaN or infinite. Check its motors and cables.")


def _observation(reading: Reading, spec: Spec, task: str) -> Observation[np.ndarray]:
    """The pictures are scaled and placed just as a dataset's are when it is read."""
    frames = np.zeros((1, len(spec.cameras), spec.height, spec.width, 3), np.uint8)
    for frame, camera in zip(frames[0], spec.cameras, strict=True):
        picture = frame[spec.picture_of(camera)]
        picture[:] = scaled(reading[CAMERA_PREFIX + camera], picture.shape[:2])
    state = np.array([reading[layout.STATE]], np.float32) if spec.state else None
    return Observation(np.arange(1), frames, state, (task,))
