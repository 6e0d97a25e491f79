"""What `policy.json` holds, and the sizes at which a policy can be made."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from oneiro.core.errors import OneiroError, require_range
from oneiro.core.files import read_document, write_document
from oneiro.core.limits import MotionLimits
from oneiro.core.residual import BaseRecord
from oneiro.core.spec import Spec
from oneiro.core.vla import VlaOptions
from oneiro.nn.sizes import LatentSize
from oneiro.policies.registry import ARCHITECTURES, BUILT_IN, LEROBOT, RESIDUAL

POLICY_FILE = "policy.json"
POLICY_WEIGHTS = "model.safetensors"
CHANGES_FILE = "changes.safetensors"

Precision = Literal["auto", "same", "fp32"]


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
class VlaSize:
    """The size of a new OpenVLA-OFT or pi0.5. The default suits `tabletop`."""

    side: int = 64
    """Pictures are resized to a square of this side."""
    patch: int = 8
    """Pixels on a side of one image token."""
    vision_width: int = 64
    """Width of the vision towers."""
    vision_depth: int = 1
    """Transformer blocks of the vision towers."""
    width: int = 64
    """Width of the language model, and of pi0.5's action expert."""
    depth: int = 4
    """Layers of the language model, and of pi0.5's action expert."""
    heads: int = 2
    """Attention heads of each transformer."""

    def __post_init__(self) -> None:
        require_range(self, "side", "patch", "vision_width", "width", low=1, high=16384)
        require_range(self, "vision_depth", "depth", "heads", low=1, high=256)
        if (
            self.side % self.patch
            or self.width % (2 * self.heads)
            or self.vision_width % self.heads
        ):
            raise OneiroError(
                "side must be a multiple of patch, width of twice heads, and vision_width of heads."
            )


@dataclass(frozen=True)
class Base:
    """The checkpoint to which a trained policy's changes apply."""

    path: str
    """Relative to the policy's folder, or absolute."""
    fingerprint: str
    statistics: str
    """A hash of those that training used."""


@dataclass(frozen=True)
class ActionChange:
    """What a residual adds to one number of an action on recorded frames, in the robot's units."""

    name: str
    bound: float
    mean: float
    root_mean_square: float
    by_call: tuple[float, ...]
    """The mean at each call of an episode."""


@dataclass(frozen=True)
class Residual:
    """What makes a policy a bounded correction to another, which is its base."""

    base: BaseRecord
    size: LatentSize
    chunk: int
    """Actions that are run from each of the base's chunks."""
    changes: tuple[ActionChange, ...] = ()
    limits: MotionLimits | None = None
    """For a real robot. A simulator limits motion by itself."""
    instructions: tuple[str, ...] = ()
    """Those that it was trained on."""

    def __post_init__(self) -> None:
        require_range(self, "chunk", low=1, high=self.base.chunk)


@dataclass(frozen=True)
class PolicyConfig:
    architecture: str
    spec: Spec
    size: MiniSize | None = None
    seen_scenes: tuple[str, ...] = ()
    """The `ENV:SEED` of every collection that shaped these weights, so that `eval` can warn."""
    vla: VlaOptions | None = None
    base: Base | None = None
    trained_from: str | None = None
    """In an export, the fingerprint of what was its base."""
    still: tuple[str, ...] = ()
    """The built-in policy: deltas that were 0 in all that it was cloned from. They stay 0."""
    residual: Residual | None = None

    def __post_init__(self) -> None:
        if self.architecture not in (*ARCHITECTURES, LEROBOT, RESIDUAL):
            raise OneiroError(f"the architecture '{self.architecture}' is unknown. Upgrade Oneiro.")
        if self.architecture == BUILT_IN:
            key, is_given = "size", self.size is not None
        elif self.architecture == RESIDUAL:
            key, is_given = "residual", self.residual is not None
        else:
            key, is_given = "vla.chunk", bool(self.vla and self.vla.chunk)
        if not is_given:
            raise OneiroError(f"the key '{key}' is missing.")
        if self.residual and self.residual.limits:
            self.residual.limits.require_size(self.spec.action.size)
        if unknown := sorted({*self.still} - {*self.spec.action.names}):
            raise OneiroError(f"'still' names {unknown[0]!r:.80}, which is no action. Remove it.")

    @property
    def chunk(self) -> int:
        if self.residual:
            return self.residual.chunk
        chunk = self.size.chunk if self.size else self.vla and self.vla.chunk
        assert isinstance(chunk, int)
        return chunk

    def save(self, folder: Path) -> None:
        write_document(folder / POLICY_FILE, "policy", self)


def read_config(folder: Path) -> PolicyConfig:
    return read_document(folder / POLICY_FILE, "policy", PolicyConfig)
