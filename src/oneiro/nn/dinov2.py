"""DINOv2 as a frozen image encoder, read from a checkpoint in the layout of `transformers`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oneiro.backend.device import cpu_bf16, fast_dtype
from oneiro.backend.weights import load_module, read_tensors, refuse_faults
from oneiro.core.errors import OneiroError
from oneiro.core.files import fingerprint, read_json
from oneiro.core.hub import local_folder
from oneiro.core.records import from_known
from oneiro.nn.vit import Vit, VitSize

DEFAULT_ENCODER = "facebook/dinov2-small"
CONFIG_FILE, WEIGHTS_FILE = "config.json", "model.safetensors"
# Patches on a side, which makes 224 pixels, and the cells on a side that they are averaged into.
GRID, CELLS = 16, 8
# Later blocks say no more about where things are.
BLOCKS = 5
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
IMAGES_PER_PASS = {"cpu": 8, "cuda": 256}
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


@dataclass(frozen=True)
class EncoderFiles:
    """An encoder that has been found and checked, but whose weights are not loaded."""

    folder: Path
    size: VitSize

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.folder, (WEIGHTS_FILE,))

    def load(self, device: torch.device) -> Dinov2:
        path = self.folder / WEIGHTS_FILE
        try:
            tensors = _our_tensors(read_tensors(path), self.size)
        except KeyError as missing:
            refuse_faults(path, [f"{missing.args[0]} is missing"])
        with cpu_bf16(allowed=True):
            dtype = fast_dtype(device)
        vit = load_module(lambda: Vit(self.size, "none"), path, device, dtype, tensors)
        return Dinov2(vit).requires_grad_(False).to(device)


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


class Dinov2(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, vit: Vit) -> None:
        super().__init__()
        self.vit, self.features = vit, CELLS**2 * vit.size.width
        self.register_buffer("mean", 255 * torch.tensor(IMAGENET_MEAN).view(3, 1, 1))
        self.register_buffer("std", 255 * torch.tensor(IMAGENET_STD).view(3, 1, 1))

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        """[..., H, W, 3] uint8 of any size to [..., features] float16."""
        parts = images.flatten(0, -4).split(IMAGES_PER_PASS[self.mean.device.type])
        cells = [_averaged(self.tokens(part.to(self.mean.device))) for part in parts]
        return torch.cat(cells).view(*images.shape[:-3], self.features)

    def tokens(self, images: Tensor) -> Tensor:
        """[N, H, W, 3] uint8 to [N, patches, width] normalised patch tokens."""
        side, pixels = self.vit.size.side, images.permute(0, 3, 1, 2).float()
        shrinks = max(images.shape[1:3]) > side
        pixels = F.interpolate(pixels, (side, side), mode="bilinear", antialias=shrinks)
        tokens = self.vit((pixels - self.mean) / self.std)
        return F.layer_norm(tokens.float(), tokens.shape[-1:])


def _averaged(tokens: Tensor) -> Tensor:
    """[N, patches, width] to [N, CELLS, CELLS, width]"""
    return tokens.view(len(tokens), CELLS, GRID // CELLS, CELLS, GRID // CELLS, -1).mean((2, 4)).half()


def _our_tensors(stored: dict[str, Tensor], size: VitSize) -> dict[str, Tensor]:
    positions = stored["embeddings.position_embeddings"][0].float()  # [1 + patches, width]
    side = math.isqrt(len(positions) - 1)
    table = positions[1:].T.reshape(1, -1, side, side)
    table = F.interpolate(table, (size.grid, size.grid), mode="bicubic")
    tensors = {
        "positions": table[0].flatten(1).T,
        "class_token": stored["embeddings.cls_token"] + positions[0],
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
