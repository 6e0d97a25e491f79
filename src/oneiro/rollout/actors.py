"""Ways to choose actions in a real environment."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Observation, Policy, Scene
from oneiro.core.interrupts import stop_if_asked
from oneiro.core.monitor import SILENT, Monitor
from oneiro.core.spec import ActionSpec, require_compatible
from oneiro.core.vla import NO_OPTIONS, VlaOptions
from oneiro.envs.kind import EnvKind
from oneiro.envs.real import RealEnv
from oneiro.policies.acting import episode_actor, exploring_actor
from oneiro.policies.detection import EXPERT, RANDOM
from oneiro.policies.folders import own_config
from oneiro.policies.frozen import open_frozen
from oneiro.rollout.instructions import asking_for_instruction
from oneiro.rollout.loop import Actor
from oneiro.rollout.random_policy import random_actor

EXPERT_CHUNK = 8


@dataclass(frozen=True)
class Player:
    """A policy. Where `policy` is None, the env's scripted expert or random actions."""

    name: str
    fingerprint: str
    policy: Policy | None
    chunk: int
    """Actions that are run from each call."""
    seen_scenes: tuple[str, ...] = ()
    exploration: float = 0.0
    whole_chunk: bool = True
    """Whether `chunk` is all that the policy gives."""
    history: int = 1
    statistics: str | None = None
    """A hash of a large policy's action statistics."""
    needs_batches: bool = True
    """Whether asking for one episode's actions at a time would be much slower."""
    lock: AbstractContextManager[Any] = field(default_factory=threading.Lock, compare=False)
    """Held while the policy acts, since the episodes of several threads may share it."""

    @property
    def cameras(self) -> tuple[str, ...]:
        return self.policy.spec.cameras if self.policy else ()

    def actor(self, env: RealEnv, scenes: Sequence[Scene]) -> Actor:
        policy, chunk = self.policy, self.chunk
        env.history = self.history
        if policy is None and self.name == RANDOM:
            return random_actor(env.spec, scenes, chunk)
        if policy is None:
            return lambda observation: env.expert_actions(chunk)
        if self.exploration:
            act = exploring_actor(policy, self.name, scenes, chunk, self.exploration)
        else:
            act = episode_actor(policy, scenes, chunk)
        asking = asking_for_instruction(act, self.name, self.seen_scenes, env.kind.name)

        def in_turn(observation: Observation[Any]) -> Any:
            with self.lock:
                stop_if_asked()
                return asking(observation.narrowed(env.spec, policy.spec))

        return in_turn


def is_scripted(name: str) -> bool:
    """A policy's folder that is called `random` is meant before the random policy."""
    if name.casefold() == RANDOM:
        return not any(Path(name).glob("*.safetensors")) and own_config(Path(name)) is None
    return name.casefold() == EXPERT


def open_player(
    name: str,
    kind: EnvKind,
    device: str,
    chunk: int | None = None,
    options: VlaOptions = NO_OPTIONS,
    monitor: Monitor = SILENT,
) -> Player:
    if is_scripted(name):
        if (script := name.casefold()) == EXPERT and not kind.has_expert:
            raise OneiroError(
                f"{kind.name} has no scripted expert. tabletop, metaworld, libero/spatial and "
                "libero/object have one. Give --policy a policy, or `random`."
            )
        if script == RANDOM and not kind.has_pose:
            raise OneiroError(
                f"Nothing says which numbers of the state of {kind.name} are its pose, so random "
                "targets would make it jump. In its metadata, give each target the same name in "
                "`action_names` and `state_names`, or give its first pose as `rest_action`."
            )
        whole = chunk in (None, EXPERT_CHUNK)
        chunk = chunk or EXPERT_CHUNK
        return Player(script, script, None, chunk, whole_chunk=whole, needs_batches=False)
    frozen = open_frozen(name, options, kind.spec)
    require_compatible(frozen.spec, frozen.title, kind.spec, kind.name)
    if chunk and frozen.record.fingerprint and chunk > frozen.chunk:
        raise OneiroError(f"--chunk is {chunk}, but {name} gives {frozen.chunk} actions.")
    monitor.warn_each(frozen.warnings)
    policy = frozen.load(device)
    chunk = chunk or frozen.chunk
    return Player(
        name, frozen.fingerprint, policy, chunk, frozen.seen_scenes,
        whole_chunk=chunk == frozen.chunk, history=frozen.history,
        statistics=frozen.record.statistics,
        needs_batches=not (frozen.served or frozen.tiny) and _is_gpu(device),
        lock=nullcontext() if frozen.served else threading.Lock(),
    )  # fmt: skip


def _is_gpu(device: str) -> bool:
    from oneiro.backend.device import pick_device  # A server's client needs no torch.

    return pick_device(device).type == "cuda"


def replaying(
    recordings: Sequence[np.ndarray], chunk: int, action: ActionSpec, steps: int
) -> Actor:
    """Play each row's [T, D] actions without looking, then hold still until `steps`."""
    scripts = np.stack([action.pad(actions, steps + chunk) for actions in recordings])
    offsets = count(step=chunk)

    def act(observation: Observation[Any]) -> np.ndarray:
        offset = next(offsets)
        return scripts[observation.rows, offset : offset + chunk]

    return act


def taking_over(first: Actor, then: Actor, chunks: np.ndarray) -> Actor:
    """Each row follows `then` from its entry in `chunks` on. Both see every observation."""
    numbers = count()

    def act(observation: Observation[Any]) -> np.ndarray:
        taken = chunks[observation.rows, None, None] <= next(numbers)
        return np.where(taken, np.asarray(then(observation)), np.asarray(first(observation)))

    return act


def with_noise(
    act: Actor,
    action: ActionSpec,
    chunk_noise: ArrayLike,
    step_noise: float,
    generators: Sequence[np.random.Generator],
    first_chunks: np.ndarray,
    span: float = math.inf,
) -> Actor:
    """Add one draw for each chunk and one for each step, from the row's own generator.

    `chunk_noise` may differ by row. A row gets noise for `span` chunks from its entry in
    `first_chunks` on.
    """
    chunks, by_row = count(), np.broadcast_to(chunk_noise, (len(generators), action.size))

    def noisy(observation: Observation[Any]) -> np.ndarray:
        actions = act(observation)  # [B, K, D]
        noise = [
            generators[row].normal(0, by_row[row], action.size)
            + generators[row].normal(0, step_noise, actions.shape[1:])
            for row in observation.rows
        ]
        since = next(chunks) - first_chunks[observation.rows, None, None]
        change = ((since >= 0) & (since < span)) * np.stack(noise) * action.scale
        return action.nudged(actions, change)

    return noisy


def with_varied_noise(
    act: Actor,
    action: ActionSpec,
    most_noise: ArrayLike,
    step_noise: float,
    generators: Sequence[np.random.Generator],
) -> Actor:
    """As `with_noise`, at a level that each row draws.

    A policy that leaves a delta at 0 cannot undo a drift in it, so only those that it has moved in
    the episode get noise.
    """
    levels = np.array([[generator.random()] for generator in generators]) * most_noise
    moved = np.tile(action.is_absolute, (len(generators), 1))  # [rows, D]

    def watched(observation: Observation[Any]) -> np.ndarray:
        actions = np.asarray(act(observation))
        moved[observation.rows] |= actions.any(axis=1)
        return actions

    noisy = with_noise(watched, action, levels, step_noise, generators, np.zeros(len(moved), int))
    return lambda observation: noisy(observation) * moved[observation.rows, None]
