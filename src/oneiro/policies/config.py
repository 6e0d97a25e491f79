"""What `policy.json` holds."""

from __future__ import annotations

from dataclasses import dataclass

from oneiro.core.errors import OneiroError, require_range
from oneiro.core.spec import Spec

POLICY_FILE = "policy.json"
POLICY_WEIGHTS = "model.safetensors"


@dataclass(frozen=True)
class MiniSize:
    """The size of the built-in policy."""

    chunk: int = 8
    """Actions that one call gives."""
    channels: int = 16
    """Width of the convolutions."""
    depth: int = 0
    """Further 3 x 3 convolutions, for scenes in which colour does not tell objects apart."""
    keypoints: int = 16
    """Image points that each camera is reduced to."""
    hidden: int = 256
    """Width of the layers from keypoints to actions."""

    def __post_init__(self) -> None:
        require_range(self, "chunk", "keypoints", "hidden", low=1, high=4096)
        require_range(self, "channels", low=1, high=1024)
        require_range(self, "depth", low=0, high=16)


@dataclass(frozen=True)
class PolicyConfig:
    architecture: str
    spec: Spec
    size: MiniSize
    seen_scenes: tuple[str, ...] = ()
    """The `ENV:SEED` of every collection that shaped these weights, so that `eval` can warn."""

    def __post_init__(self) -> None:
        if self.architecture != "mini":
            raise OneiroError(f"the architecture '{self.architecture}' is unknown. Upgrade Oneiro.")
