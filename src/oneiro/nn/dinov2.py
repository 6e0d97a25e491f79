"""Reading a DINOv2 checkpoint in the layout of `transformers`."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from oneiro.backend.weights import misfits, read_tensors, refuse_faults
from oneiro.core.errors import OneiroError, require_range
from oneiro.core.files import read_json
from oneiro.core.hub import local_folder
from oneiro.core.records import from_known
from oneiro.core.residual import DEFAULT_ENCODER
from oneiro.nn.image_encoder import ImageEncoder, load_encoder
from oneiro.nn.sizes import VitSize

CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"
# Patches on a side, which makes 224 pixels.
GRID = 16
# Later blocks say no more about where things are.
BLOCKS = 5
POSITIONS, CLASS_TOKEN = "embeddings.position_embeddings", "embeddings.cls_token"
BLOCK_NAMES = {
    "norm1": "norm1",
    "norm2": "norm2",
    "q": "attention.attention.query",
    "k": "attention.attention.key",
    "v": "attention.attention.value",
    "o": "attention.output.dense",
    "fc1": "mlp.fc1",
    "fc2": "mlp.fc2",
}


@dataclass(frozen=True)
class _Config:
    model_type: str
    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    patch_size: int
    mlp_ratio: float = 4.0
    use_swiglu_ffn: bool = False

    def __post_init__(self) -> None:
        sizes = "hidden_size", "num_hidden_layers", "num_attention_heads"
        require_range(self, *sizes, low=1, high=2048)
        require_range(self, "patch_size", low=1, high=64)
        require_range(self, "mlp_ratio", low=1, high=4)
        if self.hidden_size % self.num_attention_heads:
            raise OneiroError("'num_attention_heads' must divide 'hidden_size'. Download it again.")


@dataclass(frozen=True)
class EncoderFiles:
    """An encoder that has been found and checked, but whose weights are not loaded."""

    folder: Path
    size: VitSize
    filmed: bool = False

    def for_robot(self, side: int) -> EncoderFiles:
        """A robot waits at every call, so frames that fit in half of the patches get no more."""
        half = replace(self.size, grid=GRID // 2)
        return replace(self, size=half if side <= half.side else self.size, filmed=True)

    def load(self, device: torch.device) -> ImageEncoder:
        path = self.folder / WEIGHTS_FILE
        try:
            tensors = _our_tensors(path, self.size)
        except KeyError as missing:
            raise OneiroError(f"{path} lacks {missing.args[0]}. Download it again.") from None
        # Rounded as they will be stored, so that a saved policy sees what its training saw.
        rounded = {name: tensor.bfloat16() for name, tensor in tensors.items()}
        return load_encoder(path, self.size, device, rounded, self.filmed)


def open_encoder(name: Path) -> EncoderFiles:
    """`name` is a folder or a Hugging Face id."""
    try:
        folder = local_folder(name, only=(CONFIG_FILE, WEIGHTS_FILE))
    except OneiroError as error:
        raise OneiroError(
            f"The image encoder is missing. {error} Without a network, run `hf download "
            f"{DEFAULT_ENCODER} --local-dir DIR` elsewhere, copy DIR here, and pass --encoder DIR."
        ) from None
    path = folder / CONFIG_FILE
    config = from_known(_Config, read_json(path), path)
    if config.model_type != "dinov2" or config.use_swiglu_ffn:
        raise OneiroError(
            f"{name} is not DINOv2's small, base or large model without registers. Give --encoder "
            f"one of those, such as {DEFAULT_ENCODER}."
        )
    width = config.hidden_size
    size = VitSize(
        width=width,
        blocks=min(BLOCKS, config.num_hidden_layers),
        heads=config.num_attention_heads,
        mlp=int(config.mlp_ratio * width),
        patch=config.patch_size,
        grid=GRID,
        registers=0,
    )
    return EncoderFiles(folder, size)


def _our_tensors(path: Path, size: VitSize) -> dict[str, Tensor]:
    stored = read_tensors(path)
    embeddings = {name: stored[name] for name in (POSITIONS, CLASS_TOKEN)}
    side = max(1, math.isqrt(max(0, stored[POSITIONS].numel() // size.width - 1)))
    expected = {
        POSITIONS: torch.empty(1, 1 + side**2, size.width),
        CLASS_TOKEN: torch.empty(1, 1, size.width),
    }
    refuse_faults(path, misfits(embeddings, expected))
    positions = stored[POSITIONS][0].float()  # [1 + patches, width]
    table = positions[1:].T.reshape(1, -1, side, side)
    table = F.interpolate(table, (size.grid, size.grid), mode="bicubic")
    tensors = {
        "positions": table[0].flatten(1).T,
        "class_token": stored[CLASS_TOKEN].float() + positions[0],
        "registers": torch.zeros(1, 0, size.width),
    }
    for kind in ("weight", "bias"):
        tensors[f"patches.{kind}"] = stored[f"embeddings.patch_embeddings.projection.{kind}"]
    for number in range(size.blocks):
        ours, theirs = f"blocks.{number}", f"encoder.layer.{number}"
        for name, their_name in BLOCK_NAMES.items():
            for kind in ("weight", "bias"):
                tensors[f"{ours}.{name}.{kind}"] = stored[f"{theirs}.{their_name}.{kind}"]
        for branch in (1, 2):
            tensors[f"{ours}.scale{branch}"] = stored[f"{theirs}.layer_scale{branch}.lambda1"]
    return tensors
