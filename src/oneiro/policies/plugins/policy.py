"""A plug-in as a trainable policy: it gets tensors on its device, and its answers are checked."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from oneiro.backend.noise import RowNoise
from oneiro.core.errors import OneiroError
from oneiro.core.files import PLUGIN_FILE, write_document
from oneiro.core.interfaces import Noise, Observation, Plugin, Trace
from oneiro.policies.base import TrainablePolicy
from oneiro.policies.config import PolicyConfig
from oneiro.policies.plugins.saved import OUR_NAMES, Saved

HASHED_NUMBERS = 2**16


class _NoiseOn(NamedTuple):
    noise: Noise
    device: torch.device

    def normal(self, rows: np.ndarray, *shape: int) -> Tensor:
        return self.noise.normal(rows, *shape).to(self.device)


class PluginPolicy(TrainablePolicy):
    # A plug-in's own files may round its weights, and its loss may wait for the GPU.
    changes_file, suits_cuda_graphs = "trainer/weights.safetensors", False

    def __init__(self, plugin: Plugin, config: PolicyConfig, factory: str | None) -> None:
        super().__init__(config)
        self.plugin, self.factory = plugin, factory
        self.horizon = getattr(plugin, "horizon", config.chunk)
        self.name = factory or config.architecture
        self._instructions: list[str] = []
        self.eval()  # With dropout, no sample could be scored again.

    @property
    def exploration(self) -> float:
        return self.plugin.exploration

    @exploration.setter
    def exploration(self, value: float) -> None:
        self.plugin.exploration = value

    @property
    def shared_noise(self) -> bool:
        return getattr(self.plugin, "shared_noise", False)

    @shared_noise.setter
    def shared_noise(self, wanted: bool) -> None:
        if hasattr(self.plugin, "shared_noise"):
            self.plugin.shared_noise = wanted

    @torch.no_grad()
    def act(self, observation: Observation[Any], noise: Noise | None = None) -> np.ndarray:
        noise = noise or RowNoise(0, int(observation.rows.max()) + 1, self.device)
        actions = self.plugin.act(self._placed(observation), _NoiseOn(noise, self.device))
        return self._checked("act", actions, len(observation.rows), self.chunk).cpu().numpy()

    @torch.no_grad()
    def sample(
        self, observation: Observation[Any], steps: int, noise: Noise
    ) -> tuple[Tensor, Trace]:
        answer = self.plugin.sample(self._placed(observation), steps, _NoiseOn(noise, self.device))
        if not (isinstance(answer, tuple) and len(answer) == 2 and isinstance(answer[1], dict)):
            raise self._fault(f"sample gave {_described(answer)}. Return the actions and a dict.")
        (actions, trace), rows = answer, len(observation.rows)
        for key, values in trace.items():
            if not (isinstance(values, Tensor) and values.shape[:1] == (rows,)):
                raise self._fault(
                    f"the trace's '{key}' is {_described(values)}. Keep only tensors there, each "
                    f"with one entry for each of the {rows} rows."
                )
        if "log_prob" not in trace:
            raise self._fault("the trace has no 'log_prob'. Put the sample's score there.")
        score = self._checked("the trace's 'log_prob'", trace["log_prob"], rows, steps)
        actions = self._checked("sample", actions, rows, steps).to(self.device)
        return actions, trace | {"log_prob": score}

    def log_prob(self, trace: Trace) -> Tensor:
        rows, steps, _ = trace["log_prob"].shape
        return self._checked("log_prob", self.plugin.log_prob(trace), rows, steps).to(self.device)

    def freeze_vision(self) -> None:
        if not hasattr(self.plugin, "freeze_vision"):
            raise self._fault("there is no freeze_vision. Add it, or pass --grpo.train-vision.")
        self.plugin.freeze_vision()

    def changes(self) -> dict[str, Tensor]:
        """All that training can change. `save` may round it, or leave some of it out."""
        weights = {n: weight for n, weight in self.named_parameters() if weight.requires_grad}
        stored = self.state_dict().keys()
        return weights | {n: buffer for n, buffer in self.named_buffers() if n in stored}

    def weights_hash(self) -> str:
        digest = hashlib.sha256()
        for _, tensor in (*self.named_parameters(), *self.named_buffers()):
            some = tensor.detach().flatten()[:: 1 + tensor.numel() // HASHED_NUMBERS]
            digest.update(some.float().cpu().numpy().tobytes())
        return digest.hexdigest()[:16]

    def save(self, folder: Path, changes: dict[str, Tensor] | None = None) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.plugin.save(folder)
        files = sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
        if not files:
            raise self._fault("save wrote nothing. Write the weights into the given folder.")
        if taken := [path.parts[0] for path in files if path.parts[0].casefold() in OUR_NAMES]:
            raise self._fault(f"save wrote '{taken[0]}', which Oneiro needs. Use another name.")
        size = sum(weight.numel() for weight in self.parameters())
        names = tuple(path.as_posix() for path in files)
        saved = Saved(self.factory, self.weights_hash(), size, names)
        write_document(folder / PLUGIN_FILE, "plugin", saved)
        self.config.save(folder)

    def require_loss(self) -> None:
        if not hasattr(self.plugin, "loss"):
            raise self._fault("there is no loss to clone with. Add loss(observation, actions).")

    def encode_inputs(
        self, instructions: Sequence[str], state: np.ndarray | None
    ) -> dict[str, Tensor]:
        """Behaviour cloning draws its batches from tensors, so instructions become numbers."""
        self._instructions = sorted(set(instructions))
        numbers = {text: number for number, text in enumerate(self._instructions)}
        inputs = {"instruction": torch.tensor([numbers[text] for text in instructions])}
        return inputs | ({} if state is None else {"state": torch.as_tensor(state)})

    def cloning_loss(self, inputs: dict[str, Tensor], targets: Tensor) -> Tensor:
        frames = inputs["frames"].float().round().clamp(0, 255).to(torch.uint8)
        texts = tuple(self._instructions[number] for number in inputs["instruction"].tolist())
        seen = Observation(np.arange(len(frames)), frames, inputs.get("state"), texts)
        loss = self.plugin.loss(self._placed(seen), targets.to(self.device))  # type: ignore[attr-defined]
        if not (isinstance(loss, Tensor) and loss.ndim == 0 and loss.requires_grad):
            raise self._fault(
                f"loss gave {_described(loss)}. Return one number, with its gradient."
            )
        return loss

    def _placed(self, observation: Observation[Any]) -> Observation[Tensor]:
        """Copies, since the same frames may go on to be recorded or remembered."""
        frames = torch.as_tensor(observation.frames).to(self.device, copy=True)
        state = None
        if self.spec.state:
            state = torch.as_tensor(observation.state).to(self.device, torch.float32, copy=True)
        return Observation(observation.rows.copy(), frames, state, observation.instructions)

    def _checked(self, source: str, values: object, rows: int, steps: int) -> Tensor:
        shape = [rows, steps, self.spec.action.size]
        if not (
            isinstance(values, Tensor) and values.is_floating_point() and [*values.shape] == shape
        ):
            raise self._fault(
                f"{source} gave {_described(values)}. Make it a tensor of floats, of the shape "
                f"{shape}: rows, steps and an action's numbers."
            )
        if not values.isfinite().all():
            raise self._fault(
                f"{source} gave NaN or infinity. Check its weights and statistics, and look for a "
                "division by zero."
            )
        return values.float()

    def _fault(self, message: str) -> OneiroError:
        return OneiroError(f"In the plug-in {self.name}, {message}")


def _described(value: object) -> str:
    if isinstance(value, Tensor):
        return f"{value.dtype} of the shape {list(value.shape)}"
    return "None" if value is None else f"a {type(value).__name__}"
