"""What playing needs of a policy server, whichever protocol it speaks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from oneiro.core.errors import OneiroError, require_range
from oneiro.core.interfaces import MOST_HISTORY, Scene
from oneiro.core.records import from_plain
from oneiro.core.spec import Spec

PROTOCOL = 1
# In either protocol, the key of a list with the observations of the steps just before.
EARLIER = "earlier"
# A server's first pass may compile its model, and each request may wait for many others.
SECONDS_TO_ANSWER = 600.0


@dataclass(frozen=True)
class Description:
    """What `oneiro serve policy` says of its policy. Other servers say nothing of the kind."""

    spec: Spec
    chunk: int
    fingerprint: str
    seen_scenes: tuple[str, ...]
    protocol: int = PROTOCOL
    history: int = 1
    """The consecutive steps whose observations it reads. All but the last are sent as `earlier`."""
    remembers: bool = False
    """Its actions depend on the session's earlier calls, as with temporal ensembling."""

    def __post_init__(self) -> None:
        require_range(self, "history", low=1, high=MOST_HISTORY)


def read_description(told: Any, url: str) -> Description:
    if not isinstance(told, dict) or told.get("protocol") != PROTOCOL:
        raise OneiroError(f"{url} speaks another protocol. Install the same Oneiro on both sides.")
    return from_plain(Description, told, url)


class PolicyInput(NamedTuple):
    frames: np.ndarray  # [T, V, H, W, 3], one moment for each of the link's `history`
    state: np.ndarray | None  # [S]
    instruction: str
    earlier: tuple[PolicyInput, ...] | None = None
    """Only for our own server, and a policy with a `history`."""


class Session(Protocol):
    """One episode's session with the server."""

    def ask(self, inputs: PolicyInput) -> np.ndarray:
        """[K, D] actions"""

    def close(self) -> None: ...


class Link(Protocol):
    description: Description | None
    history: Sequence[int]
    """The steps whose frames the policy sees, counted from the present, which is 0."""
    usual_chunk: int
    """The actions that this protocol's own clients run from a reply."""

    def usual_cameras(self, offered: Spec) -> Sequence[str]: ...

    def begin(self, spec: Spec, scene: Scene) -> Session: ...
