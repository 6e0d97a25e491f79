"""The interface of a bundle: a world model that another project released, read as it is."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from torch import Tensor, nn

from oneiro.core.errors import OneiroError

if TYPE_CHECKING:
    from oneiro.world_model.video.config import WorldConfig
    from oneiro.world_model.video.paths import PlainPath
    from oneiro.world_model.video.readers import CostModel


class Part(NamedTuple):
    """One network's tensors, and the file that they are mapped from."""

    path: Path
    tensors: Mapping[str, Tensor]

    def size(self, name: str, axis: int) -> int:
        if name not in self.tensors or self.tensors[name].ndim <= axis:
            raise OneiroError(f"{self.path}: {name} is missing or misshapen. Download it again.")
        return self.tensors[name].shape[axis]


class Bundle:
    reference_path: ClassVar[type[PlainPath]]
    """The numerics of its own environment, which `--reference` reproduces."""
    cost_model: ClassVar[type[CostModel]]
    """Needed only where its config sets `cost_model`."""
    state_regressor: ClassVar[type[nn.Module]]
    """Needed only where its config sets `state_regressor`."""

    @staticmethod
    def recognises(folder: Path) -> bool:
        raise NotImplementedError

    @staticmethod
    def starts(folder: Path) -> Path:
        """Where it keeps its initial states, if it has any."""
        raise NotImplementedError

    @staticmethod
    def open(folder: Path) -> tuple[WorldConfig, dict[str, Part]]:
        """Its config, and each network's tensors under that network's name in `World`."""
        raise NotImplementedError
