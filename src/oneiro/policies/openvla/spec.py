"""What an OpenVLA-OFT checkpoint's files say."""

from __future__ import annotations

import math
from dataclasses import dataclass

from torch import Tensor

from oneiro.core.errors import OneiroError
from oneiro.policies.footprint import Footprint
from oneiro.policies.lerobot.names import plain_name
from oneiro.policies.openvla import tensors
from oneiro.policies.openvla.actions import ActionStatistics
from oneiro.policies.openvla.network import OpenVlaNetwork, OpenVlaSize
from oneiro.policies.vla.spec import CheckpointSpec

USUAL_PROMPT_TOKENS = 36


@dataclass(frozen=True)
class Normalisation:
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __post_init__(self) -> None:
        if not len(self.mean) == len(self.std) == 3 or min(self.std) <= 0:
            raise OneiroError("each tower needs 3 means and 3 positive standard deviations.")


@dataclass(kw_only=True)
class OpenVlaSpec(CheckpointSpec):
    size: OpenVlaSize
    first_action: int
    statistics: ActionStatistics
    normalisations: list[Normalisation]

    @property
    def footprint(self) -> Footprint:
        size, views = self.size, len(self.options.cameras or ())
        towers, patches = (size.dino, size.siglip), views * size.dino.grid**2
        tokens = patches + USUAL_PROMPT_TOKENS + (self.options.chunk or 0) * self.action_size
        seeing = sum(tower.block_weights for tower in towers) + size.projector * size.llama.width
        flop = 2.0 * (tokens * size.llama.weights + patches * seeing)
        kept = tokens * size.llama.kept_numbers + views * sum(t.kept_numbers for t in towers)
        matrices = [s for n, s in self.shapes.items() if len(s) == 2 and s[0] != size.vocabulary]
        weights = sum(map(math.prod, self.shapes.values()))
        return Footprint(weights, weights, sum(map(sum, matrices)), flop, flop, kept, tokens)

    def network(self) -> OpenVlaNetwork:
        return OpenVlaNetwork(self.size)

    def views(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        return tensors.views(self.size, self.first_action, plain_name(name), tensor)
