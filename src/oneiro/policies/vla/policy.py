"""What OpenVLA-OFT and pi0.5 do alike: what learns, and saving only that."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from oneiro.backend.passes import InPasses
from oneiro.backend.recompute import Layers
from oneiro.backend.weights import write_tensors
from oneiro.core.files import write_document
from oneiro.core.interfaces import Noise, Observation, Trace
from oneiro.policies.config import CHANGES_FILE, POLICY_FILE, PolicyConfig
from oneiro.policies.vla import lora
from oneiro.policies.vla.blueprint import Blueprint
from oneiro.policies.vla.conventions import require_familiar

# Acting gets no faster with more rows at once.
GPU_PASS_ROWS, CPU_PASS_ROWS, SMALL_GPU_PASS_ROWS = 64, 32, 1024


class VlaPolicy(nn.Module):
    network: nn.Module

    def __init__(self, blueprint: Blueprint, config: PolicyConfig) -> None:
        super().__init__()
        self.blueprint, self.config, self.spec, self.chunk = (
            blueprint, config, config.spec, config.chunk,
        )  # fmt: skip
        self.exploration = 1.0
        self.changed: set[str] = set()
        """Weights that differ from the base's, whether or not they still learn."""
        self._tokenizer, self._has_met_robot = blueprint.tokenizer(), False

    def read(self, instructions: Sequence[str], state: np.ndarray | None) -> dict[str, Tensor]:
        """The inputs beside the frames, on the host, padded to the longest that there can be."""
        raise NotImplementedError

    def trimmed(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Without the padding that all rows share."""
        raise NotImplementedError

    def act(self, observation: Observation[Any], noise: Noise | None = None) -> np.ndarray:
        raise NotImplementedError

    def sample(
        self, observation: Observation[Any], steps: int, noise: Noise
    ) -> tuple[Tensor, Trace]:
        raise NotImplementedError

    def log_prob(self, trace: Trace) -> Tensor:
        raise NotImplementedError

    @property
    def horizon(self) -> int:
        """Actions that cloning fits for each frame."""
        return self.chunk

    def targets(self, actions: np.ndarray) -> Tensor:
        """What `cloning_loss` needs of [N, horizon, D] actions."""
        raise NotImplementedError

    def cloning_loss(self, inputs: dict[str, Tensor], targets: Tensor) -> Tensor:
        raise NotImplementedError

    def choose_learners(self, adapter_rank: int, whole: bool = False) -> None:
        """Freeze what is not to learn. A rank of 0 means no adapters, and `whole` all weights."""
        raise NotImplementedError

    def freeze_vision(self) -> None:
        raise NotImplementedError

    @property
    def learner(self) -> nn.Module:
        """The module that holds all that RL trains, and through whose `forward` that runs."""
        return self.network

    def begin_rollouts(self, cache_bytes: int) -> None:
        """No earlier trace will be scored again. Later ones may keep this much of their work."""

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def recompute(self, wanted: bool) -> None:
        for module in self.modules():
            if isinstance(module, Layers):
                module.recompute = wanted

    def changes(self) -> dict[str, Tensor]:
        """What differs from the base, under the names of a network without adapters."""
        weights = {n.replace(lora.BASE, ""): w for n, w in self.network.named_parameters()}
        return {n: w for n, w in weights.items() if w.requires_grad or n in self.changed}

    def save(self, folder: Path, changes: dict[str, Tensor] | None = None) -> None:
        write_tensors(folder / CHANGES_FILE, self.changes() if changes is None else changes)
        config = replace(self.config, vla=self.blueprint.standing_alone(folder))
        write_document(folder / POLICY_FILE, "policy", config)

    def _inputs(self, observation: Observation[Any]) -> dict[str, Tensor]:
        state = observation.state if self.spec.state else None
        if isinstance(state, Tensor):  # In imagination it lies on the world's device.
            state = state.cpu()
        elif state is not None and not self._has_met_robot:
            require_familiar(self.blueprint.conventions, state, self.blueprint.folder)
            self._has_met_robot = True
        read = self.read(observation.instructions, None if state is None else np.asarray(state))
        return read | {"frames": torch.as_tensor(observation.frames)}

    def _pictures(self, frames: Tensor) -> list[Tensor]:
        """[B, V, H, W, 3] to each camera's picture, without the black that gave all one size."""
        pictures = list(frames.unbind(1))
        for view, camera in enumerate(self.spec.cameras if self.spec.padded else ()):
            rows, columns = self.spec.picture_of(camera)
            pictures[view] = pictures[view][:, rows, columns]
        return pictures

    def _placed(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: values.to(self.device) for name, values in self.trimmed(inputs).items()}

    def _in_passes(
        self, work: Callable[[dict[str, Tensor]], tuple[Tensor, ...]], inputs: dict[str, Tensor]
    ) -> tuple[Tensor, ...]:
        def run(*parts: Tensor) -> tuple[Tensor, ...]:
            return work(self._placed(dict(zip(inputs, parts, strict=True))))

        on_gpu = GPU_PASS_ROWS if self.blueprint.is_large else SMALL_GPU_PASS_ROWS
        rows = on_gpu if self.device.type == "cuda" else CPU_PASS_ROWS
        return InPasses(run, rows, "run the policy on")(*inputs.values())

    def _kept(self, trace: Trace) -> Trace:
        """A large policy's iteration has too many frames for the GPU."""
        place = "cpu" if self.blueprint.is_large else self.device
        return {name: values.to(place) for name, values in trace.items()}
