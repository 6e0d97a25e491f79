"""OpenVLA-OFT as its authors release it: a regression head, and perhaps a token for the state."""

from __future__ import annotations

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from oneiro.backend.weights import read_pickled_tensors
from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Noise, Observation, Trace
from oneiro.nn.layers import computing
from oneiro.policies.inventory import HEAD, PROJECTOR, oft_part
from oneiro.policies.lerobot.names import plain_name
from oneiro.policies.openvla import tensors
from oneiro.policies.openvla.actions import ActionStatistics, normalised_state, restored_actions
from oneiro.policies.openvla.network import OpenVlaNetwork, OpenVlaSize
from oneiro.policies.openvla.policy import OpenVla
from oneiro.policies.openvla.spec import OpenVlaSpec
from oneiro.policies.vla.shapes import Sizes

STOP_TOKEN, HEAD_BLOCKS = 2, 2
JPEG_QUALITY, CROP_AREA = 95, 0.9


class RegressionHead(nn.Module):
    """Its layers, and the projector's, have the names that the files give them."""

    def __init__(self, width: int, action_size: int) -> None:
        super().__init__()
        self.layer_norm1 = nn.LayerNorm(action_size * width)
        self.fc1 = nn.Linear(action_size * width, width)
        self.mlp_resnet_blocks = nn.ModuleList(
            nn.ModuleDict({"ffn": nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width))})
            for _ in range(HEAD_BLOCKS)
        )
        self.layer_norm2, self.fc2 = nn.LayerNorm(width), nn.Linear(width, action_size)

    def forward(self, hidden: Tensor) -> Tensor:
        """[B, chunk, D * width] to [B, chunk, D]"""
        x = F.relu(self.fc1(self.layer_norm1(hidden)))
        for block in self.mlp_resnet_blocks:
            x = x + F.relu(block.get_submodule("ffn")(x))
        return self.fc2(self.layer_norm2(x))


class StateProjector(nn.Module):
    def __init__(self, width: int, state_size: int) -> None:
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(state_size, width), nn.Linear(width, width)

    def forward(self, state: Tensor) -> Tensor:
        return self.fc2(F.gelu(self.fc1(state.to(self.fc1.weight.dtype))))


@dataclass(frozen=True)
class Parts:
    """The checked tensors of the head's file and the projector's."""

    weights: dict[str, Tensor]
    action_size: int
    state_size: int


def read_parts(folder: Path, width: int) -> Parts | None:
    """None for the variant with action tokens."""
    if not (path := oft_part(folder, HEAD)):
        return None
    weights, action_size = _read_part(path, "head", RegressionHead, width, ("fc2.weight", 0))
    if not (path := oft_part(folder, PROJECTOR)):
        return Parts(weights, action_size, 0)
    more, state_size = _read_part(path, "projector", StateProjector, width, ("fc1.weight", 1))
    return Parts(weights | more, action_size, state_size)


def _read_part(
    path: Path, ours: str, build: type[nn.Module], width: int, sized_by: tuple[str, int]
) -> tuple[dict[str, Tensor], int]:
    stored = {plain_name(name): t for name, t in read_pickled_tensors(path, "").items()}
    sizes = Sizes({name: tuple(tensor.shape) for name, tensor in stored.items()}, path)
    try:
        size = sizes(*sized_by)
        with torch.device("meta"):
            sizes.require({n: tuple(t.shape) for n, t in build(width, size).state_dict().items()})
    except OneiroError as error:
        raise OneiroError(
            f"{path.parent} is OpenVLA-OFT with a regression head, and cannot run without its "
            f"{ours}. {error}"
        ) from None
    return {f"{ours}.{name}": tensor for name, tensor in stored.items()}, size


class RegressionNetwork(OpenVlaNetwork):
    def __init__(self, size: OpenVlaSize, action_size: int, state_size: int) -> None:
        super().__init__(size)
        del self.action_head  # Training never touched the head for tokens.
        self.head = RegressionHead(size.llama.width, action_size)
        self.projector = StateProjector(size.llama.width, state_size) if state_size else None

    def regress(self, images: Tensor, inputs: dict[str, Tensor], chunk: int) -> Tensor:
        """[B, chunk, D] normalised actions."""
        with computing(self.embedding.weight):
            state = self.projector(inputs["state"])[:, None] if self.projector else None
            count = chunk * self.head.fc2.out_features
            hidden = self.hidden(images, inputs["tokens"], inputs["mask"], count, state, STOP_TOKEN)
            return self.head(hidden.reshape(len(hidden), chunk, -1)).float()


def shrunk(picture: np.ndarray, side: int) -> np.ndarray:
    """[side, side, 3] as the training data was stored: through JPEG, then by Lanczos."""
    if picture.shape[:2] == (side, side):
        return picture
    Image.fromarray(picture).save(stored := io.BytesIO(), "JPEG", quality=JPEG_QUALITY)
    channels = [
        channel.convert("F").resize((side, side), Image.Resampling.LANCZOS)
        for channel in Image.open(stored).split()
    ]
    return np.asarray(np.stack(channels, axis=2).round().clip(0, 255), np.uint8)  # type: ignore[arg-type]


def centre_cropped(images: Tensor) -> Tensor:
    """[N, 3, side, side] levels. The middle is enlarged again, and rounded as TensorFlow does."""
    zoom = CROP_AREA**0.5 * torch.eye(2, 3, device=images.device).expand(len(images), 2, 3)
    grid = F.affine_grid(zoom, list(images.shape), align_corners=True)
    return (F.grid_sample(images, grid, align_corners=True) * (255.5 / 255)).floor()


@dataclass(kw_only=True)
class RegressionSpec(OpenVlaSpec):
    parts: Parts
    state_statistics: ActionStatistics | None

    def network(self) -> OpenVlaNetwork:
        return RegressionNetwork(self.size, self.action_size, self.state_size)

    def views(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        return {} if plain_name(name) == tensors.HEAD else super().views(name, tensor)

    def further_weights(self) -> dict[str, Tensor]:
        return {name: weight.bfloat16() for name, weight in self.parts.weights.items()}


class RegressionOpenVla(OpenVla):
    network: RegressionNetwork
    checkpoint_spec: RegressionSpec

    def encode_inputs(
        self, instructions: Sequence[str], state: np.ndarray | None
    ) -> dict[str, Tensor]:
        inputs = super().encode_inputs(instructions, state)
        if state is not None and (statistics := self.checkpoint_spec.state_statistics):
            inputs["state"] = torch.from_numpy(normalised_state(state, statistics)).float()
        return inputs

    def resized(self, frames: Tensor) -> Tensor:
        pictures = frames.clamp(0, 255).to("cpu", torch.uint8).numpy()
        smaller = np.stack([shrunk(one, self.network.size.dino.side) for one in pictures])
        images = torch.from_numpy(smaller).to(frames.device).permute(0, 3, 1, 2).float()
        return centre_cropped(images) if self.options.center_crop else images

    @torch.no_grad()
    def act(self, observation: Observation[Any], noise: Noise | None = None) -> np.ndarray:
        (normalised,) = self._in_passes(
            lambda part: (self.network.regress(self.images(part), part, self.chunk),),
            self._inputs(observation),
        )
        flip = bool(self.options.flip_gripper)
        actions = restored_actions(normalised.cpu().numpy(), self.checkpoint_spec.statistics, flip)
        return actions.astype(np.float32)

    def sample(
        self, observation: Observation[Any], steps: int, noise: Noise
    ) -> tuple[Tensor, Trace]:
        raise OneiroError(
            f"{self.checkpoint_spec.folder} is OpenVLA-OFT with a regression head, which does not "
            "sample. Pass --exploration 0."
        )
