"""What OpenVLA-OFT and pi0.5 share: running in passes, and saving only what has changed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from oneiro.backend.passes import InPasses
from oneiro.backend.weights import write_tensors
from oneiro.core.interfaces import Observation, Trace
from oneiro.core.monitor import Monitor
from oneiro.policies.base import TrainablePolicy
from oneiro.policies.config import CHANGES_FILE, PolicyConfig
from oneiro.policies.footprint import Footprint
from oneiro.policies.vla.adapters import stored_parameters
from oneiro.policies.vla.conventions import require_familiar
from oneiro.policies.vla.export import write_changed, write_new
from oneiro.policies.vla.spec import CheckpointSpec

# Acting gets no faster with more rows at once.
GPU_PASS_ROWS, CPU_PASS_ROWS, SMALL_GPU_PASS_ROWS = 64, 32, 1024


class VlaPolicy(TrainablePolicy):
    network: nn.Module
    footprint: Footprint
    changes_file, suits_muon = CHANGES_FILE, True

    def __init__(self, checkpoint_spec: CheckpointSpec, config: PolicyConfig) -> None:
        super().__init__(config)
        self.checkpoint_spec, self.options = checkpoint_spec, checkpoint_spec.options
        self.footprint, self.exploration = checkpoint_spec.footprint, 1.0
        self.changed: set[str] = set()
        """Weights that differ from the base's, whether or not they still learn."""
        self._tokenizer, self._has_checked_state = checkpoint_spec.tokenizer(), False

    @property
    def trained_module(self) -> nn.Module:
        return self.network

    def changes(self) -> dict[str, Tensor]:
        weights = stored_parameters(self.network)
        return {n: w for n, w in weights.items() if w.requires_grad or n in self.changed}

    def save(self, folder: Path, changes: dict[str, Tensor] | None = None) -> None:
        write_tensors(folder / CHANGES_FILE, self.changes() if changes is None else changes)
        config = replace(self.config, vla=self.checkpoint_spec.copy_given_files(folder))
        config.save(folder)

    def export(self, folder: Path, monitor: Monitor) -> None:
        if self.config.base is None:  # It was created in `folder`, which lacks only the weights.
            write_new(self.checkpoint_spec, self.config, self.network.state_dict())
        else:
            changes = {name: weight.detach().cpu() for name, weight in self.changes().items()}
            write_changed(self.checkpoint_spec, self.config, changes, folder, "auto", monitor)

    def _inputs(self, observation: Observation[Any]) -> dict[str, Tensor]:
        state = observation.state if self.spec.state else None
        if isinstance(state, Tensor):  # In imagination it lies on the world model's device.
            state = state.cpu()
        elif state is not None and not self._has_checked_state:
            require_familiar(self.checkpoint_spec.conventions, state, self.checkpoint_spec.folder)
            self._has_checked_state = True
        state = None if state is None else np.asarray(state)
        inputs = self.encode_inputs(observation.instructions, state)
        return inputs | {"frames": torch.as_tensor(observation.frames)}

    def _pictures(self, frames: Tensor) -> list[Tensor]:
        """[B, V, H, W, 3] to each camera's picture, without the black that gave all one size."""
        pictures = list(frames.unbind(1))
        for view, camera in enumerate(self.spec.cameras if self.spec.padded else ()):
            rows, columns = self.spec.picture_of(camera)
            pictures[view] = pictures[view][:, rows, columns]
        return pictures

    def _placed(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: values.to(self.device) for name, values in self.trim_padding(inputs).items()}

    def _in_passes(
        self, work: Callable[[dict[str, Tensor]], tuple[Tensor, ...]], inputs: dict[str, Tensor]
    ) -> tuple[Tensor, ...]:
        def run(*parts: Tensor) -> tuple[Tensor, ...]:
            return work(self._placed(dict(zip(inputs, parts, strict=True))))

        on_gpu = GPU_PASS_ROWS if self.footprint.is_large else SMALL_GPU_PASS_ROWS
        rows = on_gpu if self.device.type == "cuda" else CPU_PASS_ROWS
        return InPasses(run, rows, "run the policy on")(*inputs.values())

    def _kept(self, trace: Trace) -> Trace:
        """A large policy's iteration has too many frames for the GPU."""
        place = "cpu" if self.footprint.is_large else self.device
        return {name: values.to(place) for name, values in trace.items()}
