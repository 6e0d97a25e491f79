"""The policy in what RLinf saves: unwrapped, with LoRA merged, and told from its critic."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from torch import Tensor

from oneiro.backend.weights import read_pickle, refuse_faults
from oneiro.core.errors import OneiroError
from oneiro.policies.lerobot.names import plain_name
from oneiro.policies.vla.adapters import DOWN, UP, factors_fit, merged_weight

WRAPPER_KEYS = ("fsdp_checkpoint", "model", "state_dict", "model_state_dict", "module")
# Critics, and the network that sizes exploration. Acting runs none of them.
TRAINING_ONLY = re.compile(r"(value_head|q_head|noise_head)\.")
PEFT_WRAPPERS = re.compile(r"base_model\.model\.|base_layer\.")


def is_training_only(name: str) -> bool:
    return bool(TRAINING_ONLY.match(plain_name(name)))


def read_result(path: Path, shapes_only: bool = False) -> dict[str, Tensor]:
    content: Any = read_pickle(path)
    for key in WRAPPER_KEYS:
        if isinstance(content, dict) and isinstance(content.get(key), dict):
            content = content[key]
    if not isinstance(content, dict) or not all(
        isinstance(name, str) and isinstance(tensor, Tensor) for name, tensor in content.items()
    ):
        raise OneiroError(f"{path} holds no table of tensors. Copy or download it again.")
    tensors = {
        PEFT_WRAPPERS.sub("", name): tensor.to("meta") if shapes_only else tensor
        for name, tensor in content.items()
    }
    for layer in [name.removesuffix(DOWN) for name in tensors if name.endswith(DOWN)]:
        down, up = tensors.pop(layer + DOWN), tensors.pop(layer + UP, None)
        old = tensors.get(f"{layer}.weight")
        if old is None or up is None or not factors_fit(old.shape, up, down):
            refuse_faults(path, [f"{layer + DOWN} does not fit its layer"])
        else:  # RLinf sets alpha to the rank, so the product has no scale.
            tensors[f"{layer}.weight"] = merged_weight(old, up, down)
    return tensors
