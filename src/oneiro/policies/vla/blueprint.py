"""A large policy's checkpoint, checked and described, with no weight loaded."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from oneiro.core.errors import OneiroError
from oneiro.core.vla import VlaOptions
from oneiro.policies.config import PolicyConfig
from oneiro.policies.vla.stored import Shapes, shapes_of_views
from oneiro.policies.vla.text import Tokenizer

if TYPE_CHECKING:
    from oneiro.policies.vla.policy import VlaPolicy

DEFAULT_CHUNK = 8
# Up to this many weights, a policy is held in fp32 and cloned whole.
LARGEST_SMALL = 500_000_000


@dataclass(frozen=True)
class Cost:
    """Of one call on one row. Enough to plan memory and time by."""

    weights: int
    trained_weights: int
    """Without adapters."""
    adapter_weights_per_rank: int
    acting_flop: float
    scoring_flop: float
    """The forward pass of an update."""
    kept_numbers: int
    """What the backward pass needs of that."""
    scored_tokens: int


@dataclass(kw_only=True)
class Blueprint(ABC):
    folder: Path
    layout: str
    shapes: Shapes
    """Under the maker's names."""
    options: VlaOptions
    """With every default filled in."""
    action_size: int
    state_size: int
    vocabulary: int
    tokenizer_file: Path | None
    tokenizer_remedy: str
    warnings: list[str] = field(default_factory=list)

    @property
    @abstractmethod
    def cost(self) -> Cost: ...

    @abstractmethod
    def make(self, config: PolicyConfig) -> VlaPolicy:
        """With random weights."""

    @abstractmethod
    def views(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        """Our weights that lie in a stored tensor. Being views, they also say how to store them."""

    def our_shapes(self) -> Shapes:
        return shapes_of_views(self.shapes, self.views)

    def keeps_fp32(self, name: str) -> bool:
        return False

    @property
    def is_large(self) -> bool:
        return self.cost.weights > LARGEST_SMALL

    def tokenizer(self) -> Tokenizer:
        if self.tokenizer_file is None:
            raise OneiroError(f"{self.folder} has no tokenizer. {self.tokenizer_remedy}")
        return Tokenizer(self.tokenizer_file, self.vocabulary)
