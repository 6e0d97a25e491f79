"""The policy that a server holds, and one pass of it over several clients' requests."""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from oneiro.backend.noise import SceneNoise
from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Observation, Policy
from oneiro.core.monitor import Monitor
from oneiro.core.spec import require_compatible
from oneiro.core.vla import VlaOptions
from oneiro.envs.registry import find_env
from oneiro.policies.frozen import open_frozen
from oneiro.policies.pictures import fitted_views
from oneiro.policies.remote.link import Description
from oneiro.wire.urls import is_url


class Request(NamedTuple):
    frames: np.ndarray  # [V, H, W, 3]
    state: np.ndarray | None  # [S]
    instruction: str


class Answer(NamedTuple):
    actions: np.ndarray  # [K, D]
    noise: SceneNoise
    """The asker's, after this pass's draws."""
    batch: int


@dataclass(frozen=True)
class Served:
    policy: Policy
    description: Description
    resizes: bool = False
    """The policy brings pictures to its own size, so a smaller one need not be enlarged first."""

    def fitted(self, pictures: Sequence[np.ndarray]) -> np.ndarray:
        """[V, H, W, 3]"""
        return fitted_views(pictures, self.policy.spec, self.resizes)

    def answer(self, requests: Sequence[Request], noises: Sequence[SceneNoise]) -> list[Answer]:
        """`noises` are left as they are, so that a pass that fails changes nothing."""
        states = [request.state for request in requests if request.state is not None]
        observation = Observation(
            rows=np.arange(len(requests)),
            frames=np.stack([request.frames for request in requests]),
            state=np.stack(states).astype(np.float32) if states else None,
            instructions=tuple(request.instruction for request in requests),
        )
        drawn = [deepcopy(noise) for noise in noises]
        actions = self.policy.act(observation, _NoiseOfEach(drawn))
        if not np.isfinite(actions).all():
            raise OneiroError("The policy gave a NaN or infinite action. Check the state sent.")
        return [Answer(*pair, len(requests)) for pair in zip(actions, drawn, strict=True)]


class _NoiseOfEach(NamedTuple):
    noises: Sequence[SceneNoise]

    def normal(self, rows: np.ndarray, *shape: int) -> torch.Tensor:
        return torch.cat([self.noises[row].normal(np.zeros(1, int), *shape) for row in rows])


def open_served(
    name: str, env: str | None, device: str, options: VlaOptions, monitor: Monitor
) -> Served:
    if name.casefold() == "expert" or is_url(name):
        raise OneiroError(f"'{name}' cannot be served. Give a policy's folder or Hugging Face id.")
    offered = find_env(env).spec if env else None
    found = open_frozen(name, options, offered)
    if offered:
        require_compatible(found.spec, found.title, offered, env)
    monitor.warn_each(found.warnings)
    told = Description(found.spec, found.chunk, found.fingerprint, found.seen_scenes)
    return Served(found.load(device), told, resizes=found.resizes)
