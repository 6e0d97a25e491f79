"""Ways to choose actions in a real environment."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, cast

import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Observation, Policy, Scene, TrainablePolicy
from oneiro.core.monitor import SILENT, Monitor
from oneiro.core.spec import ActionSpec, require_compatible
from oneiro.core.vla import NO_OPTIONS, VlaOptions
from oneiro.envs.real import RealEnv
from oneiro.envs.registry import EnvKind
from oneiro.policies.remote.policy import RemotePolicy
from oneiro.rollout.loop import Actor, narrow
from oneiro.wire.urls import is_url

EXPERT = "expert"
EXPERT_CHUNK = 8


@dataclass(frozen=True)
class Player:
    """A policy, or the env's scripted expert where `policy` is None."""

    name: str
    fingerprint: str
    policy: Policy | RemotePolicy | None
    chunk: int
    """Actions that are run from each call."""
    seen_scenes: tuple[str, ...] = ()
    exploration: float = 0.0

    @property
    def cameras(self) -> tuple[str, ...]:
        return self.policy.spec.cameras if self.policy else ()

    def actor(self, env: RealEnv, scenes: Sequence[Scene]) -> Actor:
        policy, chunk = self.policy, self.chunk
        if policy is None:
            return lambda observation: env.expert_actions(chunk)
        if isinstance(policy, RemotePolicy):
            if self.exploration:
                raise OneiroError(f"--exploration needs a local policy, and {self.name} is not.")
            ask = policy.actor(scenes, chunk)
            return lambda observation: ask(narrow(observation, env.spec, policy.spec))
        from oneiro.backend.noise import SceneNoise

        noise = SceneNoise(scenes)

        def act(observation: Observation[Any]) -> np.ndarray:
            seen = narrow(observation, env.spec, policy.spec)
            if not self.exploration:
                return policy.act(seen, noise)[:, :chunk]
            explorer = cast(TrainablePolicy, policy)
            explorer.exploration = self.exploration
            return explorer.sample(seen, chunk, noise)[0].cpu().numpy()

        return act


def open_player(
    name: str,
    kind: EnvKind,
    device: str,
    chunk: int | None = None,
    options: VlaOptions = NO_OPTIONS,
    monitor: Monitor = SILENT,
) -> Player:
    if name.casefold() == EXPERT:
        if not kind.has_expert:
            raise OneiroError(
                f"{kind.name} has no scripted expert. tabletop, metaworld, libero/spatial and "
                "libero/object have one. Give --policy a policy."
            )
        return Player(EXPERT, EXPERT, None, chunk or EXPERT_CHUNK)
    if is_url(name):
        return _remote_player(name, kind, chunk, options)
    # The expert needs no torch, which takes seconds to import.
    from oneiro.backend.device import pick_device
    from oneiro.policies.loading import open_policy

    files = open_policy(Path(name), options, kind.spec)
    config = files.config
    require_compatible(config.spec, f"The policy {name}", kind.spec, kind.name)
    if chunk and chunk > config.chunk:
        raise OneiroError(f"--chunk is {chunk}, but {name} gives {config.chunk} actions.")
    for warning in files.warnings:
        monitor.warn(warning)
    policy = files.load(pick_device(device))
    return Player(name, files.fingerprint, policy, chunk or policy.chunk, config.seen_scenes)


def _remote_player(url: str, kind: EnvKind, chunk: int | None, options: VlaOptions) -> Player:
    policy = RemotePolicy(url, kind.spec, options)
    require_compatible(policy.spec, f"The policy at {url}", kind.spec, kind.name)
    ours = policy.description
    if ours and chunk and chunk > ours.chunk:
        raise OneiroError(f"--chunk is {chunk}, but {url} gives {ours.chunk} actions.")
    seen_scenes = ours.seen_scenes if ours else ()
    return Player(url, policy.fingerprint, policy, chunk or policy.chunk, seen_scenes)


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
    chunk_noise: Sequence[float],
    step_noise: float,
    generators: Sequence[np.random.Generator],
    first_chunks: np.ndarray,
    span: float = math.inf,
) -> Actor:
    """Add one draw for each chunk and one for each step, from the row's own generator.

    A row gets noise for `span` chunks from its entry in `first_chunks` on.
    """
    chunks = count()

    def noisy(observation: Observation[Any]) -> np.ndarray:
        actions = act(observation)  # [B, K, D]
        noise = [
            generators[row].normal(0, chunk_noise, action.size)
            + generators[row].normal(0, step_noise, actions.shape[1:])
            for row in observation.rows
        ]
        since = next(chunks) - first_chunks[observation.rows, None, None]
        return action.clip(
            actions + ((since >= 0) & (since < span)) * np.stack(noise) * action.scale
        )

    return noisy
