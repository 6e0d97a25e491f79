"""The interfaces between environments, policies and trainers.

Shapes: B live rows, K steps of a chunk, V views, D action size, S state size, C cost channels.
Real environments speak NumPy; imagined ones speak tensors that stay on their device.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar, runtime_checkable

import numpy as np

from oneiro.core.spec import Spec

if TYPE_CHECKING:
    from torch import Tensor

Array = TypeVar("Array")
StartsT = TypeVar("StartsT", contravariant=True)

# The most consecutive steps whose observations a policy may read.
MOST_HISTORY = 32


class Scene(NamedTuple):
    """A real episode's layout, which depends on these two numbers alone."""

    seed: int
    number: int


@dataclass(frozen=True)
class Observation(Generic[Array]):
    rows: np.ndarray
    """[B] each row's id: its position at the reset, kept when finished rows are dropped."""
    frames: Array
    """[B, V, H, W, 3] uint8"""
    state: Array | None
    """[B, S]"""
    instructions: tuple[str, ...]
    earlier: tuple[Observation[Array], ...] = ()
    """The same rows at the steps just before, oldest first, for a policy that reads a history.
    There are fewer at the start of an episode, and none at its first step."""
    memory: tuple[dict[str, Any], ...] = ()
    """For each row, where `act` may leave something for the episode's next call. It replaces
    values and changes none, so the caller can undo a call with a shallow copy."""

    def narrowed(self, offered: Spec, needed: Spec) -> Observation[Any]:
        """Only what a policy has declared: its cameras, in its order, and perhaps the state."""
        frames: Any = self.frames
        if needed.cameras != offered.cameras:
            frames = frames[:, offered.views(needed.cameras)]
        state = self.state if needed.state else None
        earlier = tuple(moment.narrowed(offered, needed) for moment in self.earlier)
        return replace(self, frames=frames, state=state, earlier=earlier)


@dataclass(frozen=True)
class Step(Generic[Array]):
    """What a chunk of actions did to the rows that were live before it."""

    reward: Array
    """[B, K]"""
    success: Array
    """[B, K] whether the task is accomplished after each action"""
    costs: Array
    """[B, K, C]"""
    done: np.ndarray
    """[B] rows that end with this chunk"""
    observation: Observation[Array]
    """The rows that go on."""
    frames: Array | None = None
    """[B, K, V, H, W, 3] the frame after each action, when recording"""
    states: Array | None = None
    """[B, K, S] likewise"""
    dense_reward: Array | None = None
    """[B, K] a real environment's own reward, where it has one. It is only recorded."""


class Env(Protocol[StartsT, Array]):
    """A batch of episodes, stepped by chunks of actions. Finished rows are dropped."""

    spec: Spec
    max_steps: int

    def reset(self, starts: StartsT, group_size: int = 1, seed: int = 0) -> Observation[Array]:
        """Begin `group_size` consecutive rows per initial state. `seed` fixes the env's noise."""

    def step(self, actions: Array) -> Step[Array]:
        """Run [B, K, D] actions."""


class Simulator(Protocol):
    """One real episode at a time. `envs.real` makes an `Env` of several.

    It may also have `ended`, true once an episode cannot go on; `reward`, that of its last step;
    `queries`, a mapping from names to the further functions that a client of the env server may
    call; and `render_together(simulators, cameras)`, where drawing several at once is faster.
    """

    def reset(self, scene: Scene) -> str:
        """Lay out the scene, and return its instruction."""

    def step(self, action: np.ndarray) -> tuple[bool, np.ndarray]:
        """Run one [D] action. Returns success, and [C] violation flags."""

    def render(self, camera: str) -> np.ndarray:
        """[H, W, 3] uint8"""

    def state(self) -> np.ndarray:
        """[S]"""

    def expert_actions(self, steps: int) -> np.ndarray:
        """[steps, D] what a scripted expert would do next. The simulator does not move."""


class Noise(Protocol):
    """Random numbers for a batch, in which a row's draws depend on its id alone."""

    def normal(self, rows: np.ndarray, *shape: int) -> Tensor:
        """[B, *shape]"""


class Policy(Protocol):
    spec: Spec
    chunk: int

    def act(self, observation: Observation[Any], noise: Noise | None = None) -> np.ndarray:
        """[B, chunk, D] actions without exploration. Views come in the order of `spec.cameras`."""


@runtime_checkable
class EpisodicPolicy(Policy, Protocol):
    """One that must be told when episodes begin, as a server's sessions must."""

    def actor(self, scenes: Sequence[Scene], chunk: int) -> Callable[[Observation[Any]], Any]:
        """Plays these scenes, `chunk` actions from each call."""


Trace = dict[str, "Tensor"]
"""All that a policy needs to score a sample again. Every tensor has the batch axis first.

Under `log_prob` it holds the score that the sample had when it was drawn.
"""


class Plugin(Protocol):
    """The `torch.nn.Module` that a user's `factory(folder, robot)` gives. docs/plugins.md is the
    contract, and adds what is optional. `PluginPolicy` makes a `TrainablePolicy` of it.
    """

    cameras: tuple[str, ...]
    state_size: int
    action_size: int
    chunk: int
    exploration: float

    def act(self, observation: Observation[Tensor], noise: Noise) -> Tensor: ...

    def sample(
        self, observation: Observation[Tensor], steps: int, noise: Noise
    ) -> tuple[Tensor, Trace]: ...

    def log_prob(self, trace: Trace) -> Tensor: ...

    def save(self, folder: Path) -> None: ...
