"""`oneiro.load_policy`

Shapes: B rows of a batch, K actions in a chunk, D action size, S state size.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from oneiro.api.arguments import PathLike, as_integer, as_numbers, as_text
from oneiro.api.calls import plain_arguments
from oneiro.api.failures import explained_failures
from oneiro.api.vector_env import STATE, WorldModelEnv
from oneiro.backend.device import pick_device
from oneiro.config.resolve import override_table
from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Observation, Scene
from oneiro.core.libero import LIBERO
from oneiro.core.records import from_plain
from oneiro.core.spec import Spec, require_compatible
from oneiro.core.vla import VlaOptions
from oneiro.envs.registry import find_env
from oneiro.policies.acting import episode_actor
from oneiro.policies.frozen import FrozenPolicy, open_frozen
from oneiro.policies.pictures import fitted_views
from oneiro.policies.plugins.naming import naming_plugins
from oneiro.policies.residual.naming import naming_base
from oneiro.wire.urls import is_url


class LoadedPolicy:
    """A policy that is called with NumPy observations. `oneiro.load_policy` makes one."""

    robot: Spec
    """The cameras, state and actions that it needs of the robot."""
    chunk: int
    """The actions that it plans at a time."""
    history: int
    """The consecutive steps whose observations it reads. Above 1, a call needs `earlier`."""

    def __init__(self, frozen: FrozenPolicy, device: str) -> None:
        self.robot, self.chunk, self._resizes = frozen.spec, frozen.chunk, frozen.resizes
        self.history, self._policy = frozen.history, frozen.load(device)
        self._act: Callable[[Observation[Any]], np.ndarray] | None = None
        self._seed, self._episodes_begun, self._batch = 0, 0, 0

    def reset(self, seed: int | None = None) -> None:
        """Begin new episodes, in new sessions on a server. The seed fixes the policy's noise."""
        if seed is not None:
            self._seed, self._episodes_begun = as_integer(seed, "seed", least=0), 0
        self._act = None

    def __call__(
        self,
        observation: Mapping[str, Any],
        instruction: str | Sequence[str] | np.ndarray,
        earlier: Sequence[Mapping[str, Any]] = (),
    ) -> np.ndarray:
        """The next [K, D] actions in the robot's units, or [B, K, D] for a batch.

        Args:
            observation: A uint8 RGB frame [H, W, 3] under each camera's name, and the [S] state
                under "state" if the policy reads it. A batch has a first axis B on each.
            instruction: The task in words: one for all rows, or one for each.
            earlier: The episode's observations at the steps before this one, oldest first. Only
                the last `history - 1` are read.
        """
        if not isinstance(earlier, Sequence):
            raise OneiroError(
                f"earlier is a {type(earlier).__name__}. Give a list of observations."
            )
        latest, is_batch = self._read(observation, instruction)
        needed = list(earlier)[max(0, len(earlier) - self.history + 1) :]
        before = tuple(self._read(moment, instruction)[0] for moment in needed)
        if any(len(moment.rows) != len(latest.rows) for moment in before):
            raise OneiroError("earlier has another batch size. Give the same rows at every step.")
        actions = self._ask(replace(latest, earlier=before))
        return actions if is_batch else actions[0]

    def _read(
        self, observation: Mapping[str, Any], instruction: object
    ) -> tuple[Observation[Any], bool]:
        """Also whether it has a batch axis."""
        frames = self._read_frames(observation)
        batch_shape = frames[0].shape[:-3]
        rows = np.arange(batch_shape[0] if batch_shape else 1)
        state = None
        if self.robot.state:
            shape = (*batch_shape, len(self.robot.state))
            state = as_numbers(observation[STATE], "The state", shape).reshape(len(rows), -1)
        views = zip(*(frame.reshape(-1, *frame.shape[-3:]) for frame in frames), strict=True)
        fitted = np.stack([fitted_views(row, self.robot, self._resizes) for row in views])
        texts = _instructions(instruction, len(rows))
        return Observation(rows, fitted, state, texts), bool(batch_shape)

    def _read_frames(self, observation: Mapping[str, Any]) -> list[np.ndarray]:
        keys = [*self.robot.cameras, STATE] if self.robot.state else [*self.robot.cameras]
        if not isinstance(observation, Mapping):
            kind = type(observation).__name__
            raise OneiroError(f"The observation is a {kind}. Give a dict with the keys {keys}.")
        if missing := [key for key in keys if key not in observation]:
            raise OneiroError(f"The observation lacks {missing}. Give a dict with the keys {keys}.")
        frames = [np.asarray(observation[camera]) for camera in self.robot.cameras]
        for camera, frame in zip(self.robot.cameras, frames, strict=True):
            is_rgb = frame.ndim in (3, 4) and frame.shape[-1] == 3 and frame.size > 0
            if not is_rgb or frame.dtype != np.uint8 or frame.shape[:-3] != frames[0].shape[:-3]:
                raise OneiroError(
                    f"The frame '{camera}' is {frame.dtype} with the shape {frame.shape}. Give "
                    "uint8 RGB as [H, W, 3], or as [B, H, W, 3] with the same B for every camera."
                )
        return frames

    def _ask(self, observation: Observation[Any]) -> np.ndarray:
        if self._act is None or len(observation.rows) != self._batch:
            self._batch, first = len(observation.rows), self._episodes_begun
            scenes = [Scene(self._seed, first + row) for row in range(self._batch)]
            self._act = episode_actor(self._policy, scenes, self.chunk)
            self._episodes_begun += self._batch
        try:
            actions = self._act(observation)
        except BaseException:
            self.reset()  # A server's sessions end with an error, so the next call needs new ones.
            raise
        if not np.isfinite(actions).all():
            raise OneiroError("The policy gave a NaN or infinite action. Check the state's units.")
        return actions


def _instructions(instruction: Any, batch: int) -> tuple[str, ...]:
    each = [instruction] * batch if isinstance(instruction, str) else instruction
    is_list = isinstance(each, (Sequence, np.ndarray)) and np.shape(each) == (batch,)
    if not is_list or not all(isinstance(text, str) for text in each):
        raise OneiroError(
            f"instruction is {instruction!r:.80}. Give one string, or a list of {batch}."
        )
    return tuple(map(str, each))


@explained_failures()
def load_policy(
    path: PathLike,
    *,
    base: PathLike | None = None,
    plugin: str | None = None,
    env: str | WorldModelEnv | None = None,
    vla: Mapping[str, Any] | None = None,
    device: str | torch.device = "auto",
) -> LoadedPolicy:
    """Load a policy of any kind, to call as `policy(observation, instruction)`.

    Only code and servers that these arguments name are imported or contacted.

    Args:
        path: A folder, a Hugging Face id, a plug-in's `module:factory` or a server's URL.
        base: The base of a residual, where that has moved or is behind a server's URL.
        plugin: The `module:factory` that opens a plug-in policy's folder.
        env: An environment's name, or an env from `make_env`. The policy is checked against its
            robot, and one that does not know its robot takes it to be this one.
        vla: The `--vla.*` options, such as `{"chunk": 5}`.
        device: "auto", "cpu", "cuda" or "cuda:N".
    """
    name, place = as_text(path, "path"), str(pick_device(str(device)))
    base = None if base is None else as_text(base, "base")
    plugin = None if plugin is None else as_text(plugin, "plugin")
    if not isinstance(vla, Mapping | None):
        raise OneiroError(f"vla is {vla!r:.80}. Give a dict, such as {{'chunk': 5}}.")
    options = from_plain(VlaOptions, override_table(VlaOptions, plain_arguments(vla or {})), "vla")
    robot = None if env is None else _robot_of(env)
    with naming_plugins([text for text in (name, base, plugin) if text], plugin), naming_base(base):
        # Oneiro's own server replaces LIBERO with the robot that it describes.
        frozen = open_frozen(name, options, robot or (LIBERO if is_url(name) else None))
    if robot:
        require_compatible(frozen.spec, frozen.title, robot, env)
    elif frozen.record.fingerprint is None:
        raise OneiroError(f"{frozen.title} does not say which robot it is for. Name it with env=.")
    for warning in frozen.warnings:
        warnings.warn(warning, stacklevel=2)
    return LoadedPolicy(frozen, place)


def _robot_of(env: object) -> Spec:
    if isinstance(env, str):
        return find_env(env).spec
    if isinstance(unwrapped := getattr(env, "unwrapped", None), WorldModelEnv):
        return unwrapped.robot
    raise OneiroError(f"env is {env!r:.80}. Give an environment's name, or an env from make_env.")
