"""The built-in policy: convolutions, spatial-softmax keypoints, and an MLP to a whole chunk."""

from __future__ import annotations

import math
import shutil
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from oneiro.backend.device import sent_to
from oneiro.backend.graphs import SMALLEST_BUCKET, GraphedBatches, bucket_size
from oneiro.backend.inputs import TEXT_FEATURES, from_pixels, text_features
from oneiro.backend.weights import CPU, load_module
from oneiro.core.interfaces import Noise, Observation, Trace
from oneiro.core.monitor import Monitor
from oneiro.core.spec import Spec
from oneiro.core.vla import VlaOptions
from oneiro.policies.base import NewPolicy, PolicyCheckpoint, TrainablePolicy
from oneiro.policies.config import (
    POLICY_FILE,
    POLICY_WEIGHTS,
    MiniSize,
    PolicyConfig,
    Precision,
    read_config,
)

TEXT_WIDTH = 16
KEYPOINT_SHARPNESS = 8.0
# Objects move over a fraction of the picture; this brings their coordinates to unit scale.
KEYPOINT_GAIN = 4.0
# A gripper's target must move far to have any effect. Deltas add up, and an arm follows its own.
GRIPPER_NOISE = 4.0


class Keypoints(nn.Module):
    """Where each feature lies in a picture, and how far it spreads.

    Features that see only a few pixels can follow nothing but objects, even when they are cloned
    from five episodes. Deeper ones learn those episodes' layouts instead.
    """

    def __init__(self, size: MiniSize) -> None:
        super().__init__()
        self.maps = nn.Sequential(nn.Conv2d(3, size.channels, 2, stride=2), nn.ReLU())
        for _ in range(size.depth):
            self.maps.extend([nn.Conv2d(size.channels, size.channels, 3, padding=1), nn.ReLU()])
        self.maps.append(nn.Conv2d(size.channels, size.keypoints, 1))

    def forward(self, images: Tensor) -> Tensor:
        """[B, H, W, 3] to [B, 4 * keypoints] means and spreads, where a side spans -1 to 1."""
        # Without the mean colour, the background starts near zero and objects stand out.
        images = images - images.mean(dim=(1, 2), keepdim=True)
        rows = len(images)
        if images.is_cuda:  # cuDNN plans anew for each batch size, which outlasts the work.
            images = nn.functional.pad(images, (0, 0) * 3 + (0, bucket_size(rows) - rows))
        maps = self.maps(images.permute(0, 3, 1, 2))[:rows]  # [B, keypoints, h, w]
        weights = (maps.flatten(2) * KEYPOINT_SHARPNESS).softmax(dim=2)
        sides = (
            torch.linspace(-1, 1, side, device=maps.device, dtype=weights.dtype)
            for side in maps.shape[2:]
        )
        places = torch.stack(torch.meshgrid(*sides, indexing="ij"), dim=-1).flatten(0, 1)
        mean, square = (weights @ torch.cat([places, places.square()], dim=1)).split(2, dim=2)
        std = ((square - mean.square()).clamp(min=0) + 1e-4).sqrt()
        return torch.cat([mean, std], dim=2).flatten(1)


class MiniPolicy(TrainablePolicy):
    """Explores with one Gaussian draw per chunk, shared by its actions.

    Independent draws mostly cancel over a chunk, and so teach far less. An arm's targets are
    learned as offsets from its pose, where the state gives that.
    """

    state_mean: Tensor
    state_scale: Tensor
    action_center: Tensor
    action_scale: Tensor
    noise_shape: Tensor
    moving: Tensor
    pose_of_state: Tensor

    def __init__(self, config: PolicyConfig) -> None:
        super().__init__(config)
        assert config.size is not None
        self.exploration = 0.1
        self._graph: GraphedBatches | None = None
        spec, size = config.spec, config.size
        self.eyes = nn.ModuleList(Keypoints(size) for _ in spec.cameras)
        self.text = nn.Linear(TEXT_FEATURES, TEXT_WIDTH)
        inputs = 4 * size.keypoints * len(spec.cameras) + TEXT_WIDTH + len(spec.state)
        self.trunk = nn.Sequential(
            nn.Linear(inputs, size.hidden),
            nn.SiLU(),
            nn.Linear(size.hidden, size.hidden),
            nn.SiLU(),
            nn.Linear(size.hidden, size.chunk * spec.action.size),
        )
        self.register_buffer("state_mean", torch.zeros(len(spec.state)))
        self.register_buffer("state_scale", torch.ones(len(spec.state)))
        pose_of_state = _pose_of_state(spec)
        self._from_pose = bool(pose_of_state.any())
        for name, values in (
            ("action_center", spec.action.center),
            ("action_scale", spec.action.scale),
            ("noise_shape", np.where(spec.action.is_gripper, GRIPPER_NOISE, 1).astype(np.float32)),
            ("moving", np.isin(spec.action.names, config.still, invert=True)),
            ("pose_of_state", pose_of_state),
        ):
            self.register_buffer(name, torch.tensor(values, device="cpu"), persistent=False)

    def forward(self, frames: Tensor, text: Tensor, state: Tensor | None = None) -> Tensor:
        """[B, V, H, W, 3] uint8 to [B, chunk, D] actions, with their range mapped to [-1, 1]."""
        dtype = self.text.weight.dtype
        images = from_pixels(frames, dtype)
        parts = [eye(images[:, view]) * KEYPOINT_GAIN for view, eye in enumerate(self.eyes)]
        parts.append(self.text(text.to(dtype)))
        if state is not None:
            parts.append((state.to(dtype) - self.state_mean) / self.state_scale)
        actions = self.trunk(torch.cat(parts, dim=1)).unflatten(1, (self.chunk, -1))
        if state is None or not self._from_pose:
            return actions
        # Not a matrix product, which autocast would round.
        pose = (state.to(dtype)[:, :, None] * self.pose_of_state).sum(dim=1)
        start = (pose - self.action_center) / self.action_scale * self.pose_of_state.sum(dim=0)
        return actions + start[:, None]

    @torch.no_grad()
    def act(self, observation: Observation[Any], noise: Noise | None = None) -> np.ndarray:
        inputs = self._inputs(observation)
        rows, _, *size, _ = inputs["frames"].shape
        fits = rows <= SMALLEST_BUCKET and size == [self.spec.height, self.spec.width]
        compute = self._graph if self._graph and fits else self._exact_actions
        return compute(*inputs.values())[0].cpu().numpy()

    @torch.inference_mode(False)  # Its buffers are written at each call, in any mode.
    @torch.no_grad()
    def capture_acting(self) -> None:
        """On a GPU, a few rows then take one launch. Simulators that ask in turn wait for those."""
        spec, device = self.spec, self.action_center.device
        shape = 1, len(spec.cameras), spec.height, spec.width, 3
        others = self.encode_inputs([""], np.zeros((1, len(spec.state))))
        # Of a copy, since a graph would go on reading where moved weights once lay.
        self._graph = GraphedBatches(deepcopy(self)._exact_actions)
        # Now, since capturing in one of several threads would fail the others' calls.
        self._graph(torch.zeros(shape, dtype=torch.uint8, device=device), *others.values())

    def _exact_actions(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        # fp32 results vary in their last digit with the batch size, and contacts amplify that.
        # In fp64 the variation vanishes on rounding, so an episode never depends on its batch.
        exact = {name: tensor.double() for name, tensor in self.state_dict().items()}
        return (self._to_actions(torch.func.functional_call(self, exact, inputs).float()),)

    @torch.no_grad()
    def sample(
        self, observation: Observation[Any], steps: int, noise: Noise
    ) -> tuple[Tensor, Trace]:
        inputs = self._inputs(observation)
        draw = noise.normal(observation.rows, 1, self.spec.action.size)
        mean = self(**inputs)[:, :steps]
        sampled = mean + draw.to(mean.device) * self.noise_shape * self.exploration
        scored = {"sampled": sampled, "log_prob": self._density(sampled, mean)}
        return self._to_actions(sampled), inputs | scored

    def log_prob(self, trace: Trace) -> Tensor:
        sampled = trace["sampled"]  # [B, steps, D]
        mean = self(trace["frames"], trace["text"], trace.get("state"))
        return self._density(sampled, mean[:, : sampled.shape[1]])

    def _density(self, sampled: Tensor, mean: Tensor) -> Tensor:
        """That of the shared draw, spread evenly over the steps that were run."""
        steps, std = sampled.shape[1], self.noise_shape * self.exploration
        draw = (sampled - mean).mean(dim=1, keepdim=True) / std
        density = -draw.square() / 2 - std.log() - math.log(2 * math.pi) / 2
        return (density * self.moving / steps).expand_as(sampled)

    def freeze_vision(self) -> None:
        self.eyes.requires_grad_(False)

    def fit_statistics(self, examples: dict[str, np.ndarray], new: bool) -> None:
        """Also keeps still the deltas that none of the examples moves, nor any earlier one.

        Nearly 0 is not enough: robosuite then lets the hand's tilt drift. Nor could a world model
        tell what exploring them does.
        """
        if new and "state" in examples:
            states = torch.from_numpy(examples["state"])
            std = states.std(dim=0, correction=0)
            self.state_mean.copy_(states.mean(dim=0))
            self.state_scale.copy_(torch.where(std > 1e-6, std, 1))
        action, actions = self.spec.action, examples["actions"]
        moving = actions.any(axis=0) | action.is_absolute | (not actions.any())
        if not new:
            moving |= self.moving.cpu().numpy()
        self.moving.copy_(torch.from_numpy(moving))
        self.config = replace(self.config, still=tuple(compress(action.names, ~moving)))

    def encode_inputs(self, instructions: Sequence[str], state: Any) -> dict[str, Tensor]:
        device = self.action_center.device
        inputs = {"text": text_features(instructions, device)}
        if self.spec.state:
            inputs["state"] = sent_to(device, state)
        return inputs

    def cloning_targets(self, actions: np.ndarray) -> Tensor:
        return torch.from_numpy((actions - self.spec.action.center) / self.spec.action.scale)

    def cloning_loss(self, inputs: dict[str, Tensor], targets: Tensor) -> Tensor:
        return nn.functional.smooth_l1_loss(self(**inputs), targets, beta=0.1)

    def _inputs(self, observation: Observation[Any]) -> dict[str, Tensor]:
        frames = sent_to(self.action_center.device, observation.frames)
        return {"frames": frames} | self.encode_inputs(observation.instructions, observation.state)

    def _to_actions(self, normalised: Tensor) -> Tensor:
        actions = normalised.clamp(-1, 1) * self.action_scale + self.action_center
        return actions.where(self.moving, 0)


@dataclass(frozen=True)
class MiniCheckpoint(PolicyCheckpoint):
    stored: PolicyConfig | None = None
    """That of the folder's weights, once the policy has been shortened."""

    @classmethod
    def open(
        cls, folder: Path, architecture: str, options: VlaOptions, robot: Spec | None
    ) -> MiniCheckpoint:
        return cls(folder, read_config(folder))

    @classmethod
    def create(cls, folder: Path, architecture: str, new: NewPolicy) -> MiniCheckpoint:
        return cls(folder, PolicyConfig(architecture, new.robot, new.size))

    def random_policy(self, device: torch.device, whole: bool = True) -> MiniPolicy:
        return MiniPolicy(self.config).to(device)

    def load(self, device: torch.device, whole: bool = False) -> MiniPolicy:
        config = self.stored or self.config
        policy = load_module(lambda: MiniPolicy(config), self.folder / POLICY_WEIGHTS, device)
        if self.stored is None:
            return policy
        short, weights = self.random_policy(device), policy.state_dict()
        for name, tensor in short.state_dict().items():
            # Only the last layer is smaller. Its rows give the actions in their order.
            tensor.copy_(weights[name][: len(tensor)])
        return short

    def deploy(self, device: torch.device) -> MiniPolicy:
        policy = self.load(device)
        if device.type == "cuda":
            policy.capture_acting()
        return policy

    def shortened(self, chunk: int) -> MiniCheckpoint:
        assert self.config.size is not None
        config = replace(self.config, size=replace(self.config.size, chunk=chunk))
        return replace(self, config=config, stored=self.stored or self.config)

    def export(self, out: Path, precision: Precision, monitor: Monitor) -> dict[str, Any]:
        """The files are copied, so that the export has the same fingerprint."""
        self.load(CPU)
        for name in (POLICY_FILE, POLICY_WEIGHTS):
            shutil.copyfile(self.folder / name, out / name)
        return {"layout": "oneiro"}


def _pose_of_state(spec: Spec) -> np.ndarray:
    """[S, D] with a 1 where a number of the state measures one of the arm's targets."""
    table = np.zeros((len(spec.state), spec.action.size), np.float32)
    for number, place in enumerate(spec.action.measured_by(spec.state)):
        if place is not None and not spec.action.is_gripper[number]:
            table[place, number] = 1
    return table
