"""A new architecture of policy: one linear layer from coarse pictures to a chunk of actions."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from oneiro.backend.weights import load_module
from oneiro.cli.main import main
from oneiro.core.interfaces import Noise, Observation, Trace
from oneiro.core.spec import Spec
from oneiro.core.vla import VlaOptions
from oneiro.policies.base import NewPolicy, PolicyCheckpoint, TrainablePolicy
from oneiro.policies.config import POLICY_WEIGHTS, PolicyConfig
from oneiro.policies.folders import own_config
from oneiro.policies.registry import ARCHITECTURES, Architecture

SIDE, CHUNK = 8, 8


class LinearPolicy(TrainablePolicy):
    def __init__(self, config: PolicyConfig) -> None:
        super().__init__(config)
        self.exploration = 0.1
        pixels = len(self.spec.cameras) * 3 * SIDE**2
        self.layer = nn.Linear(pixels, self.chunk * self.spec.action.size)

    def forward(self, frames: Tensor | np.ndarray) -> Tensor:
        """[B, V, H, W, 3] levels to [B, chunk, D] actions."""
        images = torch.as_tensor(frames, device=self.device).flatten(0, 1).movedim(3, 1) / 255
        coarse = F.adaptive_avg_pool2d(images, SIDE).reshape(len(frames), -1)
        return self.layer(coarse).unflatten(1, (self.chunk, -1))

    @torch.no_grad()
    def act(self, observation: Observation, noise: Noise | None = None) -> np.ndarray:
        return self(observation.frames).cpu().numpy()

    @torch.no_grad()
    def sample(self, observation: Observation, steps: int, noise: Noise) -> tuple[Tensor, Trace]:
        frames = torch.as_tensor(observation.frames)
        draw = noise.normal(observation.rows, steps, self.spec.action.size).to(self.device)
        trace = {"frames": frames, "actions": self(frames)[:, :steps] + self.exploration * draw}
        return trace["actions"], trace | {"log_prob": self.log_prob(trace)}

    def log_prob(self, trace: Trace) -> Tensor:
        mean = self(trace["frames"])[:, : trace["actions"].shape[1]]
        return torch.distributions.Normal(mean, self.exploration).log_prob(trace["actions"])

    def freeze_vision(self) -> None:
        """It has no image encoder."""

    def encode_inputs(self, instructions: Sequence[str], state: np.ndarray | None) -> dict:
        return {}

    def cloning_loss(self, inputs: dict[str, Tensor], targets: Tensor) -> Tensor:
        return F.mse_loss(self(inputs["frames"]), targets)


class LinearCheckpoint(PolicyCheckpoint):
    @classmethod
    def open(cls, folder: Path, architecture: str, options: VlaOptions, robot: Spec | None) -> Self:
        return cls(folder, own_config(folder))

    def load(self, device: torch.device, whole: bool = False) -> LinearPolicy:
        return load_module(lambda: LinearPolicy(self.config), self.folder / POLICY_WEIGHTS, device)

    @classmethod
    def create(cls, folder: Path, architecture: str, new: NewPolicy) -> Self:
        return cls(folder, PolicyConfig(architecture, new.robot, vla=VlaOptions(chunk=CHUNK)))

    def random_policy(self, device: torch.device, whole: bool = True) -> LinearPolicy:
        return LinearPolicy(self.config).to(device)


ARCHITECTURES["linear"] = Architecture(
    f"{__name__}:LinearCheckpoint", creatable=True, reads_state=False
)

if __name__ == "__main__":
    sys.exit(main())
