"""LoRA through peft, on every linear layer. Alpha equals the rank, so no scale is stored."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from oneiro.core.errors import OneiroError, needing_extra

DOWN, UP, BASE = ".lora_A.default.weight", ".lora_B.default.weight", ".base_layer"


def require_peft() -> Any:
    with needing_extra("LoRA", "peft", "vla"):
        import peft
    return peft


def add_adapters(network: nn.Module, rank: int) -> None:
    """Afterwards only the adapters learn, in fp32."""
    peft = require_peft()
    names = [name for name, layer in network.named_modules() if isinstance(layer, nn.Linear)]
    config = peft.LoraConfig(
        r=rank, lora_alpha=rank, target_modules=names, init_lora_weights="gaussian"
    )
    config._register_custom_module({nn.Linear: _lean_layer()})
    peft.inject_adapter_in_model(config, network)
    for name, weight in network.named_parameters():
        if weight.requires_grad_(is_adapter(name)).requires_grad:
            weight.data = weight.data.float()


@cache
def _lean_layer() -> type:
    class LeanLora(require_peft().tuners.lora.Linear):  # type: ignore[misc]
        """peft's own forward copies its input to fp32 and passes over its output three times."""

        def forward(self, x: Tensor) -> Tensor:
            rows = x.flatten(0, -2)
            out = self.base_layer(rows)
            down, up = (part["default"].weight.to(out.dtype) for part in (self.lora_A, self.lora_B))
            return out.addmm_(F.linear(rows, down), up.T).unflatten(0, x.shape[:-1])

    return LeanLora


def is_adapter(name: str) -> bool:
    return name.endswith((DOWN, UP))


def rank_of(changes: Mapping[str, Tensor]) -> int:
    return next((len(tensor) for name, tensor in changes.items() if name.endswith(DOWN)), 0)


def require_rank(changes: Mapping[str, Tensor], rank: int, policy: object) -> None:
    if rank and rank_of(changes) not in (0, rank):
        raise OneiroError(
            f"{policy} has adapters of rank {rank_of(changes)}, which would be trained on. "
            "Pass that as --adapter-rank, or export the policy first."
        )


def changed_weight(changes: Mapping[str, Tensor], name: str, old: Tensor) -> Tensor | None:
    """What `changes` make of the weight `name`, in fp32. None if they leave it alone."""
    new, layer = changes.get(name), name.removesuffix(".weight")
    if layer + DOWN not in changes:
        return new
    return (old if new is None else new).float() + changes[layer + UP] @ changes[layer + DOWN]
