"""The policy that a server holds, and one pass of it over several clients' requests."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy, deepcopy
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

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
from oneiro.policies.remote.link import EARLIER, Description
from oneiro.wire import values
from oneiro.wire.urls import is_url


class Request(NamedTuple):
    frames: np.ndarray  # [V, H, W, 3]
    state: np.ndarray | None  # [S]
    instruction: str
    earlier: tuple[Request, ...] = ()
    """For a policy with a history: one for each earlier step that it reads, oldest first."""


class Progress(NamedTuple):
    """All that a policy carries through an episode."""

    noise: SceneNoise
    memory: dict[str, Any] | None
    """None for a caller with no session."""


class Answer(NamedTuple):
    actions: np.ndarray  # [K, D]
    progress: Progress
    """The asker's, after this pass."""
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

    def read(self, message: dict[str, Any], moment: Callable[[dict[str, Any]], Request]) -> Request:
        """`moment` reads one step's observation. The oldest stands for any that are left out."""
        request, most = moment(message), self.description.history - 1
        if not most:
            return request
        sent = message.get(EARLIER)
        if not isinstance(sent, list) or len(sent) > most:
            raise OneiroError(
                f"This policy reads {most + 1} consecutive steps. Send a list of the observations "
                f"of up to {most} before this one as '{EARLIER}', oldest first. It is empty only "
                "when an episode begins."
            )
        earlier = [moment(values.table(one, EARLIER)) for one in sent]
        padding = [(*earlier, request)[0]] * (most - len(earlier))
        return request._replace(earlier=(*padding, *earlier))

    def answer(self, requests: Sequence[Request], before: Sequence[Progress]) -> list[Answer]:
        """`before` is left as it is, so that a pass that fails changes nothing."""
        after = [Progress(deepcopy(noise), copy(memory)) for noise, memory in before]
        observation = _stacked(requests)
        memories = tuple(memory for _, memory in after if memory is not None)
        if len(memories) == len(requests):
            observation = replace(observation, memory=memories)
        actions = self.policy.act(observation, _NoiseOfEach([noise for noise, _ in after]))
        if not np.isfinite(actions).all():
            raise OneiroError("The policy gave a NaN or infinite action. Check the state sent.")
        return [Answer(*pair, len(requests)) for pair in zip(actions, after, strict=True)]


def _stacked(requests: Sequence[Request]) -> Observation[np.ndarray]:
    states = [request.state for request in requests if request.state is not None]
    return Observation(
        rows=np.arange(len(requests)),
        frames=np.stack([request.frames for request in requests]),
        state=np.stack(states).astype(np.float32) if states else None,
        instructions=tuple(request.instruction for request in requests),
        earlier=tuple(map(_stacked, zip(*(request.earlier for request in requests), strict=True))),
    )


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
    frozen = open_frozen(name, options, offered)
    if offered:
        require_compatible(frozen.spec, frozen.title, offered, env)
    monitor.warn_each(frozen.warnings)
    # A call that fails is undone or repeated here, which a session on the base's server cannot be.
    afresh = f"A server would ask the base of {name} in a new session at every call"
    if frozen.served and frozen.remembers:
        raise OneiroError(
            f"{afresh}, but that base averages its plans over an episode. Give --base the folder "
            "that is served there, in place of its URL."
        )
    if frozen.remembers is None:
        monitor.warn(f"{afresh}. If that base has a memory, use `oneiro.load_policy` instead.")
    description = Description(
        frozen.spec, frozen.chunk, frozen.fingerprint, frozen.seen_scenes,
        history=frozen.history, remembers=bool(frozen.remembers),
    )  # fmt: skip
    return Served(frozen.load(device), description, resizes=frozen.resizes)
