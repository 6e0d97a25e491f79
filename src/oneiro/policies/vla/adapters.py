"""A policy's LoRA adapters, which are stored under PEFT's names with alpha equal to the rank."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from oneiro.nn.lora import LoraLinear
from oneiro.policies.vla.shapes import Shapes

DOWN, UP = ".lora_A.default.weight", ".lora_B.default.weight"


def add_adapters(network: nn.Module, rank: int) -> None:
    """Adapts every linear layer. Afterwards only the adapters learn, in fp32."""
    network.requires_grad_(False)
    for name, layer in list(network.named_modules()):
        if isinstance(layer, nn.Linear):
            # These are PEFT's draws for its "gaussian" init, so a seed gives the same adapters.
            down = nn.Linear(layer.in_features, rank, bias=False).weight.detach()
            nn.Linear(rank, layer.out_features, bias=False)
            down = down.normal_(std=1 / rank).to(layer.weight).float()
            network.set_submodule(name, LoraLinear(layer, down))


@torch.no_grad()
def load_adapters(network: nn.Module, adapters: Mapping[str, Tensor]) -> None:
    add_adapters(network, rank_of(adapters))
    for name, weight in stored_parameters(network).items():
        if name in adapters:
            weight.copy_(adapters[name])


def stored_parameters(network: nn.Module) -> dict[str, Tensor]:
    """A layer's own weights keep the names that they have without adapters."""
    parameters: dict[str, Tensor] = {}
    for name, weight in network.named_parameters():
        name = re.sub(r"\.up$", UP, re.sub(r"\.down$", DOWN, name))
        parameters[re.sub(r"\.layer\.(weight|bias)$", r".\1", name)] = weight
    return parameters


def with_adapter_shapes(shapes: Shapes, changes: Mapping[str, Tensor]) -> Shapes:
    """`shapes`, and those that each whole pair of factors in `changes` must have."""
    expected, rank = dict(shapes), rank_of(changes)
    for name, shape in shapes.items():
        layer = name.removesuffix(".weight")
        if len(shape) == 2 and {layer + DOWN, layer + UP} <= changes.keys():
            expected |= {layer + DOWN: (rank, shape[1]), layer + UP: (shape[0], rank)}
    return expected


def factors_fit(shape: Sequence[int], up: Tensor, down: Tensor) -> bool:
    """Whether they adapt a weight of that shape. A convolution's `up` has a kernel of 1."""
    if len(shape) < 2 or down.shape[1:] != tuple(shape[1:]) or not len(down):
        return False
    return up.shape == (shape[0], len(down), *[1] * (len(shape) - 2))


def merged_weight(old: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """The weight plus the product of its factors, in fp32."""
    return old.float() + (up.flatten(1).float() @ down.flatten(1).float()).view(old.shape)


def is_adapter(name: str) -> bool:
    return name.endswith((DOWN, UP))


def rank_of(changes: Mapping[str, Tensor]) -> int:
    return next((len(tensor) for name, tensor in changes.items() if name.endswith(DOWN)), 0)


def changed_weight(changes: Mapping[str, Tensor], name: str, old: Tensor) -> Tensor | None:
    """What `changes` make of the weight `name`, in fp32. None if they leave it alone."""
    new, layer = changes.get(name), name.removesuffix(".weight")
    if layer + DOWN not in changes:
        return new
    return merged_weight(old if new is None else new, changes[layer + UP], changes[layer + DOWN])
