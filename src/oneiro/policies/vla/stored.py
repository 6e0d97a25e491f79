"""A checkpoint's tensors under its maker's names: reading them, and writing them again."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from oneiro.backend.weights import read_pickle, read_tensors, refuse_faults, write_safetensors
from oneiro.core.errors import OneiroError
from oneiro.core.files import read_json, write_json
from oneiro.policies.folders import INDEX_FILE
from oneiro.policies.inventory import read_weights
from oneiro.policies.lerobot.names import ADAPTER_WEIGHTS, plain_name
from oneiro.policies.orbax import files as orbax_files
from oneiro.policies.vla.adapters import DOWN, UP, factors_fit, merged_weight
from oneiro.policies.vla.peft_adapter import read_adapter
from oneiro.policies.vla.shapes import Shapes

WRAPPER_KEYS = ("fsdp_checkpoint", "model", "state_dict", "model_state_dict", "module")
# Critics, and the network that sizes exploration. Acting runs none of them.
TRAINING_ONLY = re.compile(r"(value_head|q_head|noise_head)\.")
PEFT_WRAPPERS = re.compile(r"base_model\.model\.|base_layer\.")


def read_file(path: Path) -> dict[str, Tensor]:
    """Mapped where the format allows, so that only what is used is read."""
    if path.is_dir():
        return orbax_files.read_tensors(path)
    return read_tensors(path) if path.suffix == ".safetensors" else _read_rlinf(path)


def read_shapes(files: list[Path]) -> Shapes:
    """The shapes of the tensors that make up the policy. An adapter stands for its base."""
    shapes: Shapes = {}
    for path in files:
        if path.is_dir():
            return orbax_files.read_shapes(path)
        if path.name == ADAPTER_WEIGHTS:
            tensors = read_weights(read_adapter(path.parent).base)
        elif path.suffix == ".safetensors":
            tensors = read_tensors(path)
        else:
            tensors = _read_rlinf(path, shapes_only=True)
        shapes |= {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    return {name: s for name, s in shapes.items() if not TRAINING_ONLY.match(plain_name(name))}


def _read_rlinf(path: Path, shapes_only: bool = False) -> dict[str, Tensor]:
    """The tensors in what RLinf saves: unwrapped, and with LoRA merged."""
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


def rewrite(
    folder: Path, files: list[Path], out: Path, change: Callable[[str, Tensor], Tensor | None]
) -> None:
    """Write `files` under `out`, one at a time. `change` gives None for a tensor that stays."""
    total = 0
    for path in files:
        target, tensors = out / path.relative_to(folder), read_file(path)
        changed = {n: new for n, old in tensors.items() if (new := change(n, old)) is not None}
        target.parent.mkdir(parents=True, exist_ok=True)
        total += _write(path, target, tensors | changed, changed)
    if (index := files[0].parent / INDEX_FILE).is_file():
        content = read_json(index) | {"metadata": {"total_size": total}}
        write_json(out / index.relative_to(folder), content)


def _write(
    path: Path, target: Path, whole: dict[str, Tensor], changed: Mapping[str, Tensor]
) -> int:
    if path.is_dir():
        orbax_files.write_tensors(path, changed, target)
    elif path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            write_safetensors(target, whole, file.metadata())
    else:
        with target.open("wb") as opened:  # Given a path, torch hides why a write failed.
            torch.save(whole, opened)
    return sum(tensor.nbytes for tensor in whole.values())
