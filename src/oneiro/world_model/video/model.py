"""A world model: codec, dynamics, reward model, and perhaps a cost model and a state reader."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from oneiro.backend.inputs import from_pixels
from oneiro.backend.weights import save_weights, write_tensors
from oneiro.core.files import write_document
from oneiro.core.spec import WORLD_FILE
from oneiro.world_model.video import flow
from oneiro.world_model.video.codecs.base import Codec
from oneiro.world_model.video.config import WorldConfig
from oneiro.world_model.video.dit import DiT, Dynamics
from oneiro.world_model.video.readers import CostModel, LatentCostModel, StateReader
from oneiro.world_model.video.registry import CODECS, registered_class
from oneiro.world_model.video.reward_models import RewardModel

PART_FILES = {
    "codec": "codec.safetensors",
    "dynamics": "dynamics.safetensors",
    "reward_model": "head.safetensors",
    "cost_model": "cost_head.safetensors",
    "state_reader": "state_reader.safetensors",
}
# A target that crosses its whole range in 12 frames changes by 1 in each.
CHANGE_GAIN, LARGEST_CHANGE = 6.0, 3.0


def part_builders(config: WorldConfig) -> dict[str, Callable[[], Any]]:
    """What builds each of the networks that it has, by their names in `World`."""
    spec, codec = config.spec, registered_class(CODECS, config.codec.kind)
    builders: dict[str, Callable[[], Any]] = {
        "codec": partial(codec, config.codec.settings, spec.height, spec.width),
        "dynamics": partial(DiT, config.dynamics, config.latent_shape, config.action_features),
        "reward_model": partial(config.head.model, config),
    }
    if spec.cost_channels:
        cost_model = config.bundle.cost_model if config.cost_model else LatentCostModel
        builders["cost_model"] = partial(cost_model, config)
    if spec.state:
        reader = config.bundle.state_regressor if config.state_regressor else StateReader
        builders["state_reader"] = partial(reader, config)
    return builders


def count_weights(config: WorldConfig, part: str) -> int:
    with torch.device("meta"):
        return sum(weight.numel() for weight in part_builders(config)[part]().parameters())


def _changes(actions: Tensor) -> Tensor:
    """[B, 13, D]. The anchor's action leads nowhere, and the next one's forerunner is unknown."""
    known = (CHANGE_GAIN * actions[:, 1:].diff(dim=1)).clamp(-LARGEST_CHANGE, LARGEST_CHANGE)
    return torch.cat([torch.zeros_like(known[:, :1]), known[:, :1], known], dim=1)


class World(nn.Module):
    """Each view passes through the codec alone. The dynamics see them stacked, top to bottom."""

    action_center: Tensor
    action_scale: Tensor

    def __init__(
        self,
        config: WorldConfig,
        codec: Codec,
        dynamics: DiT,
        reward_model: RewardModel,
        cost_model: CostModel | None = None,
        state_reader: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.config, self.codec, self.dynamics = config, codec, dynamics
        self.reward_model, self.cost_model = reward_model, cost_model
        self.state_reader = state_reader
        action = config.spec.action
        self.register_buffer("action_center", torch.tensor(action.center), persistent=False)
        self.register_buffer("action_scale", torch.tensor(action.scale), persistent=False)
        self.eval()  # Only the released networks have batch norm, and they are never trained.

    @classmethod
    def untrained(cls, config: WorldConfig) -> World:
        return cls(config, **{name: build() for name, build in part_builders(config).items()})

    @property
    def device(self) -> torch.device:
        return self.action_center.device

    @property
    def dtype(self) -> torch.dtype:
        return self.codec.dtype

    def cast(self, dtype: torch.dtype) -> World:
        """Change the networks' precision. Actions, costs, state and what reads frames stay fp32."""
        self.codec.to(dtype)
        self.dynamics.to(dtype)
        if not self.reward_model.reads_frames:
            self.reward_model.to(dtype)
        return self

    def without_costs(self) -> World:
        """The same networks, for a task that the cost model need not know."""
        parts = self.codec, self.dynamics, self.reward_model, None, self.state_reader
        return World(self.config.without_costs(), *parts).to(self.device)

    def encode(self, frames: Tensor) -> Tensor:
        """[B, 1 + 4k, V, H, W, 3] uint8 to [B, C, 1 + k, V * h, w]."""
        return self.stack_latents(self.codec.encode(self.split_frames(frames)))

    def decode(self, latents: Tensor, last: int) -> Tensor:
        """The clip's `last` frames, [B, last, V, H, W, 3] uint8."""
        return self.stack_frames(self.codec.decode(self.split_latents(latents), last))

    def split_frames(self, frames: Tensor) -> Tensor:
        """[B, T, V, ...] to the codec's [B * V, T, ...]."""
        return frames.transpose(1, 2).flatten(0, 1)

    def stack_frames(self, frames: Tensor) -> Tensor:
        return frames.unflatten(0, (-1, len(self.config.spec.cameras))).transpose(1, 2)

    def split_latents(self, latents: Tensor) -> Tensor:
        """[B, C, F, V * h, w] to the codec's [B * V, C, F, h, w]."""
        views = latents.unflatten(3, (len(self.config.spec.cameras), -1))
        return views.permute(0, 3, 1, 2, 4, 5).flatten(0, 1)

    def stack_latents(self, latents: Tensor) -> Tensor:
        views = latents.unflatten(0, (-1, len(self.config.spec.cameras)))
        return views.permute(0, 2, 3, 1, 4, 5).flatten(3, 4)

    def scale_actions(self, actions: Tensor) -> Tensor:
        scaled = (actions - self.action_center) / self.action_scale
        if gain := self.config.pose_gain:
            poses = (gain.factor * scaled[..., : gain.numbers]).clamp(-gain.limit, gain.limit)
            scaled = torch.cat([poses, scaled[..., gain.numbers :]], dim=-1)
        scaled = scaled.clamp(-1, 1) if self.config.clip_actions else scaled
        if self.config.action_changes:
            scaled = torch.cat([scaled, _changes(scaled)], dim=-1)
        return scaled.to(self.dtype)

    def generate(
        self, clean: Tensor, actions: Tensor, noise: Tensor, tuned: Dynamics | None = None
    ) -> Tensor:
        """From anchor and memory, and [B, 13, D] actions, the whole [B, C, 4, V * h, w] window."""
        scaled, dynamics = self.scale_actions(actions), tuned or self.dynamics
        new = flow.sample(dynamics, clean, scaled, noise.to(clean.dtype), self.config.sampler)
        return torch.cat([clean, new], dim=2)

    def success(self, window: Tensor, frames: Tensor, tasks: Tensor) -> Tensor:
        """[B, K] success probabilities, from the window or from its [B, K, V, ...] new frames."""
        if not self.reward_model.reads_frames:
            return self.reward_model(window[:, :, 1:], tasks).float().sigmoid()
        return self.reward_model(from_pixels(frames[:, :, 0]), tasks).sigmoid()

    def costs(self, window: Tensor, actions: Tensor, tasks: Tensor) -> Tensor:
        """[B, 8, channels] probabilities that the whole window's [B, 8, D] actions violate."""
        if self.cost_model is None:
            return actions.new_zeros(*actions.shape[:2], 0)
        return self.cost_model(window.float(), actions, tasks).float().sigmoid()

    def read_state(self, latents: Tensor, frames: Tensor) -> Tensor:
        """[B, S] from the latest [B, C, V * h, w] latent or its last [B, V, H, W, 3] frame."""
        if self.state_reader is None:
            return latents.new_zeros(len(latents), 0, dtype=torch.float32)
        return self.state_reader(frames if self.config.state_regressor else latents.float())

    def save(self, folder: Path) -> None:
        # The statistics of a bundle's own networks need fp32.
        exact = {"cost_model": self.config.cost_model, "state_reader": self.config.state_regressor}
        for name, part in self.named_children():
            if exact.get(name):
                write_tensors(folder / PART_FILES[name], part.state_dict())
            else:
                save_weights(part, folder / PART_FILES[name], torch.float16)
        write_document(folder / WORLD_FILE, "world", self.config)
