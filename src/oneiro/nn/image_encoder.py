"""The frozen image features that a latent world model and a residual policy both read."""

from __future__ import annotations

import hashlib
from functools import cached_property
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oneiro.backend.device import cpu_bf16, fast_dtype
from oneiro.backend.weights import load_module, save_weights
from oneiro.nn.colours import COLOUR_FEATURES, colour_moments
from oneiro.nn.sizes import CELLS, VitSize
from oneiro.nn.vit import Vit

ENCODER_FILE = "encoder.safetensors"
LUMA = (0.299, 0.587, 0.114)
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
PIXELS_PER_PASS = {"cpu": 2**19, "cuda": 2**23}


def feature_size(size: VitSize) -> int:
    return CELLS**2 * size.width + COLOUR_FEATURES


class ImageEncoder(nn.Module):
    """A picture's features are its cells of DINOv2's tokens, and then its colour moments."""

    mean: Tensor
    std: Tensor

    def __init__(self, vit: Vit, filmed: bool) -> None:
        super().__init__()
        self.vit, self._filmed = vit.requires_grad_(False), filmed
        for name, values in (("mean", IMAGENET_MEAN), ("std", IMAGENET_STD)):
            self.register_buffer(name, 255 * vit.positions.new_tensor(values, dtype=torch.float32))

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        """[..., H, W, 3] uint8 of any size to [..., features] float16."""
        device, (height, width, _) = self.mean.device, images.shape[-3:]
        count = PIXELS_PER_PASS[device.type] // max(height * width, self.vit.size.side**2)
        parts = images.flatten(0, -4).split(max(1, count))
        features = torch.cat([self._features(part.to(device)) for part in parts])
        return features.view(*images.shape[:-3], -1)

    def tokens(self, images: Tensor) -> Tensor:
        """[N, H, W, 3] uint8 to [N, patches, width] normalised patch tokens."""
        side, pixels = self.vit.size.side, ((images - self.mean) / self.std).permute(0, 3, 1, 2)
        shrinks = max(images.shape[1:3]) > side
        tokens = self.vit(F.interpolate(pixels, (side, side), mode="bilinear", antialias=shrinks))
        return F.layer_norm(tokens.float(), tokens.shape[-1:])

    @cached_property
    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for weight in self.vit.parameters():
            digest.update(weight.float().cpu().numpy().tobytes())
        return digest.hexdigest()[:16]

    def save(self, folder: Path) -> None:
        save_weights(self.vit, folder / ENCODER_FILE, torch.bfloat16)

    def _features(self, images: Tensor) -> Tensor:
        group = self.vit.size.grid // CELLS
        images = subsampled_chroma(images) if self._filmed else images
        cells = self.tokens(images).view(len(images), CELLS, group, CELLS, group, -1).mean((2, 4))
        return torch.cat([cells.flatten(1), colour_moments(images)], dim=1).half()


def subsampled_chroma(images: Tensor) -> Tensor:
    """[N, H, W, 3] uint8 with one colour for each 2 x 2 pixels, as a video stores them.

    A residual learns from a robot's videos, but acts on its cameras' own, sharper pictures.
    """
    pixels, (height, width) = images.permute(0, 3, 1, 2).float(), images.shape[1:3]
    luma = sum(weight * pixels[:, [channel]] for channel, weight in enumerate(LUMA))
    chroma = F.interpolate(F.avg_pool2d(pixels - luma, 2, ceil_mode=True), scale_factor=2)
    return (luma + chroma[..., :height, :width]).round().clamp(0, 255).byte().permute(0, 2, 3, 1)


def load_encoder(
    path: Path,
    size: VitSize,
    device: torch.device,
    tensors: dict[str, Tensor] | None = None,
    filmed: bool = False,
) -> ImageEncoder:
    """From a file that `save` wrote, or from the `tensors` that were made of another."""
    with cpu_bf16(allowed=True):
        dtype = fast_dtype(device)
    vit = load_module(lambda: Vit(size, "none"), path, device, dtype, tensors)
    return ImageEncoder(vit, filmed)
