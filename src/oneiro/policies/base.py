"""The two interfaces of an architecture: a policy that can be trained, and its checkpoint.

An architecture must write the abstract methods. The others have defaults that suit a small network.
Shapes: B rows, N examples, D action size, S state size.
"""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from oneiro.backend.recompute import Layers
from oneiro.backend.weights import CPU, save_weights
from oneiro.core.files import fingerprint
from oneiro.core.interfaces import Noise, Observation, Trace
from oneiro.core.libero import LIBERO
from oneiro.core.monitor import Monitor
from oneiro.core.residual import BaseRecord
from oneiro.core.spec import ActionSpec, Spec
from oneiro.core.vla import NO_OPTIONS, VlaOptions
from oneiro.policies.config import POLICY_WEIGHTS, MiniSize, PolicyConfig, Precision, VlaSize
from oneiro.policies.footprint import Footprint


class TrainablePolicy(nn.Module, ABC):
    """A `Policy` that GRPO and behaviour cloning can train."""

    exploration: float
    """How widely `sample` explores: a standard deviation, a temperature or a noise level."""
    shared_noise: bool = False
    """Whether a flow policy's actions share one draw of noise."""
    footprint: Footprint | None = None
    changes_file: ClassVar[str] = POLICY_WEIGHTS
    """The file of a run's checkpoint that holds `changes` exactly."""
    suits_muon: ClassVar[bool] = False
    """Whether Muon trains it better than AdamW from random weights."""
    suits_cuda_graphs: ClassVar[bool] = True
    """Whether `cloning_loss` never waits for the GPU."""

    def __init__(self, config: PolicyConfig) -> None:
        super().__init__()
        self.config, self.spec, self.chunk = config, config.spec, config.chunk
        self.horizon = config.chunk
        """The number of actions that behaviour cloning fits for each frame."""

    @abstractmethod
    def act(self, observation: Observation[Any], noise: Noise | None = None) -> np.ndarray:
        """[B, chunk, D] actions without exploration."""

    @abstractmethod
    def sample(
        self, observation: Observation[Any], steps: int, noise: Noise
    ) -> tuple[Tensor, Trace]:
        """[B, steps, D] exploring actions. Only these `steps` are run, and only they are scored."""

    @abstractmethod
    def log_prob(self, trace: Trace) -> Tensor:
        """[B, steps, D] under the current weights."""

    @abstractmethod
    def freeze_vision(self) -> None:
        """Stops the image encoder from learning."""

    @abstractmethod
    def encode_inputs(
        self, instructions: Sequence[str], state: np.ndarray | None
    ) -> dict[str, Tensor]:
        """The inputs other than the frames, padded to the longest that there can be."""

    @abstractmethod
    def cloning_loss(self, inputs: dict[str, Tensor], targets: Tensor) -> Tensor:
        """The loss of behaviour cloning. `inputs` are those of `encode_inputs`, and `frames`."""

    def cloning_targets(self, actions: np.ndarray) -> Tensor:
        """What `cloning_loss` needs of [N, horizon, D] actions."""
        return torch.from_numpy(actions)

    def trim_padding(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Drops the padding that all rows share."""
        return inputs

    def fit_statistics(self, examples: dict[str, np.ndarray], new: bool) -> None:
        """Adapts to the [N, D] `actions`, and any [N, S] `state`, before behaviour cloning."""

    def select_trainable(self, adapter_rank: int, whole: bool = False) -> None:
        """Freezes what is not to learn. A rank of 0 means no LoRA, and `whole` all weights."""

    def recompute(self, wanted: bool) -> None:
        """Turns activation checkpointing on or off."""
        for module in self.modules():
            if isinstance(module, Layers):
                module.recompute = wanted

    def begin_rollouts(self, cache_bytes: int) -> None:
        """No earlier trace will be scored again. Later ones may cache this much of their work."""

    def micro_batches(self, parts: Iterable[Trace]) -> Iterator[Trace]:
        """What `log_prob` is to get for each part of a minibatch, so that they can share work.

        The caller backpropagates through each before it asks for the next. Only after the last
        request are the gradients complete.
        """
        return iter(parts)

    @property
    def trained_module(self) -> nn.Module:
        """The module that holds all that RL trains, and through whose `forward` that runs."""
        return self

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def changes(self) -> dict[str, Tensor]:
        """The tensors that training can change, by their stored names. They are not copies."""
        return self.state_dict()

    def save(self, folder: Path, changes: dict[str, Tensor] | None = None) -> None:
        """A policy that can be sharded writes the gathered `changes` in place of its own."""
        save_weights(self, folder / POLICY_WEIGHTS)
        self.config.save(folder)

    def export(self, folder: Path, monitor: Monitor) -> None:
        """Saves it so that it needs no other folder."""
        self.save(folder)


@dataclass(frozen=True)
class NewPolicy:
    """What a policy with random weights is made from."""

    robot: Spec
    instructions: Sequence[str] = ()
    examples: dict[str, np.ndarray] = field(default_factory=dict)
    """[N, D] `actions` and perhaps [N, S] `state`, for the statistics."""
    options: VlaOptions = NO_OPTIONS
    vla_size: VlaSize | None = None
    """None is the released size."""
    size: MiniSize = field(default_factory=MiniSize)


@dataclass(frozen=True)
class PolicyCheckpoint(ABC):
    """A policy's folder that has been checked, but whose weights are not loaded."""

    folder: Path
    config: PolicyConfig

    resizes: ClassVar[bool] = False
    """Whether the policy brings pictures to its own size."""
    file_options: ClassVar[tuple[str, ...]] = ()
    """The fields of `VlaOptions` that may name a file."""

    @classmethod
    @abstractmethod
    def open(
        cls, folder: Path, architecture: str, options: VlaOptions, robot: Spec | None
    ) -> PolicyCheckpoint:
        """A checkpoint that does not record its robot takes it to be `robot`."""

    @abstractmethod
    def load(self, device: torch.device, whole: bool = False) -> TrainablePolicy:
        """With `whole`, every weight can be trained: all are fp32, and adapters are merged."""

    @classmethod
    def create(cls, folder: Path, architecture: str, new: NewPolicy) -> PolicyCheckpoint:
        """A creatable architecture needs this. It may write all of the folder but the weights."""
        raise NotImplementedError

    def random_policy(self, device: torch.device, whole: bool = True) -> TrainablePolicy:
        """A creatable architecture needs this too. It gives the policy with random weights."""
        raise NotImplementedError

    def deploy(self, device: torch.device) -> TrainablePolicy:
        """Loads it to be measured, with the very weights that will run after an export."""
        return self.load(device)

    def export(self, out: Path, precision: Precision, monitor: Monitor) -> dict[str, Any]:
        """Writes a self-contained copy, and gives the `layout` and any further facts to report."""
        self.load(CPU).export(out, monitor)
        return {"layout": "oneiro"}

    def describe(self) -> dict[str, Any]:
        """Checks the weights, and gives what `inspect` shows."""
        return {"parameters": sum(weight.numel() for weight in self.load(CPU).parameters())}

    @classmethod  # noqa: B027
    def require_log_probs(cls, folder: Path) -> None:
        """Refuses a variant that cannot be trained, before the user is asked for its options."""

    def require_trainable(self, adapter_rank: int = 0) -> None:  # noqa: B027
        """Refuses now what would make training fail once the weights are loaded."""

    def require_cloning_loss(self) -> None:  # noqa: B027
        """Refuses a policy that behaviour cloning cannot train."""

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.folder)

    def further_fingerprints(self) -> dict[str, str]:
        """Hashes of whatever decides the actions besides the weights."""
        return {}

    def as_base(self, place: str) -> BaseRecord:
        """What a residual records of it."""
        return BaseRecord(place, self.fingerprint, self.config.chunk)

    @property
    def warnings(self) -> list[str]:
        return []

    @property
    def footprint(self) -> Footprint | None:
        """None for a policy whose memory needs no planning."""
        return None

    def other_folders(self) -> list[Path]:
        """The folders that it reads weights from, besides its own."""
        return []

    def resolved_options(self, given: VlaOptions) -> VlaOptions:
        """The options that a run records, so that it resumes with the same."""
        return given

    def shortened(self, chunk: int) -> PolicyCheckpoint:
        """It loads as a policy that gives only the first `chunk` actions, if its network can."""
        return self

    def with_state_of(self, robot: Spec) -> PolicyCheckpoint:
        """It may ask for a state that it does not act on, to compare with its statistics."""
        return self

    @classmethod
    def anchored(cls, options: VlaOptions, folder: Path) -> VlaOptions:
        """Makes paths under `folder` absolute, so that a trained policy finds its files."""
        paths: dict[str, Any] = {}
        for key in cls.file_options:
            name = getattr(options, key)
            if name and os.path.exists(path := folder / os.path.expanduser(name)):
                paths[key] = os.path.abspath(path)
        return replace(options, **paths)


def needed_of(robot: Spec, cameras: Sequence[str], state_size: int, size: int) -> Spec:
    """What a policy needs of a robot, where its files give only cameras and sizes.

    `size` is an action's. Where the result differs from `robot`, comparing them names how.
    """
    action, state = robot.action, robot.state
    if action.size != size:
        numbers, kinds = tuple(map(str, range(size))), LIBERO.action.kinds[:1] * size
        action = ActionSpec(numbers, kinds, (0.0,) * size, (-1.0,) * size, (1.0,) * size)
    if len(state) != state_size:
        state = tuple(map(str, range(state_size)))
    spelled = {name.casefold(): name for name in robot.cameras}
    seen = tuple(spelled.get(name.casefold(), name) for name in cameras)
    return replace(robot, cameras=seen, action=action, state=state, cost_channels=())
