"""What `world.json` holds, and the window that every world model works in.

A window is 13 frames: the episode's first frame (the anchor), the 4 latest (the memory), and
8 to generate. The codec turns them into 4 latent frames: anchor, memory, and two generated.
Each frame comes with the action that led to it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from oneiro.core.errors import OneiroError, require_positive, require_range
from oneiro.core.records import from_plain
from oneiro.core.spec import MEMORY_FRAMES, Spec
from oneiro.world_model.video.codecs.config import CodecConfig
from oneiro.world_model.video.registry import (
    BUNDLES,
    REWARD_MODELS,
    registered_class,
    registered_name,
)

if TYPE_CHECKING:
    from oneiro.world_model.video.bundles import Bundle
    from oneiro.world_model.video.reward_models import RewardModel

STARTS_FOLDER = "starts"
VIDEOS_FOLDER = "videos"

FRAMES_PER_LATENT = 4
CLEAN_LATENTS, NEW_LATENTS = 2, 2
CHUNK = NEW_LATENTS * FRAMES_PER_LATENT
WINDOW_FRAMES = 1 + MEMORY_FRAMES + CHUNK
MAX_SAMPLING_STEPS = 1000


def require_one_way(reference: bool, fp8: bool) -> None:
    if reference and fp8:
        raise OneiroError("--reference computes as WoVR does, which is not in fp8. Leave one out.")


@dataclass(frozen=True)
class DynamicsConfig:
    """The diffusion transformer (DiT) that predicts the next latents."""

    width: int = 128
    """Channels of a token."""
    heads: int = 4
    """Attention heads."""
    blocks: int = 5
    """Transformer blocks."""
    ffn: int = 384
    """Width of the feed-forward layers."""
    time_features: int = 64
    """Sinusoids that encode the noise level."""
    prediction: Literal["clean", "change", "velocity"] = "clean"
    """What the network outputs: the clean latents, their change from the memory, or the flow's
    velocity."""
    learned_positions: bool = True
    """Add a learned code to each token and action."""
    memory_shortcut: bool = True
    """Start each generated token from the memory at its place, so that only change is learned."""

    def __post_init__(self) -> None:
        require_range(self, "width", "heads", "ffn", "time_features", low=1, high=65536)
        require_range(self, "blocks", low=1, high=256)
        if self.width % (2 * self.heads) or self.time_features % 2:
            raise OneiroError("width must be a multiple of twice heads, and time_features even.")


@dataclass(frozen=True)
class SamplerConfig:
    """How new latents are drawn."""

    steps: int = 1
    """Denoising steps for each chunk."""
    shift: float = 5.0
    """The timestep shift. Above 1, more of the denoising steps lie at high noise."""
    bf16_timestep: bool = False
    """Round the timestep to bf16, as WoVR's released weights always saw it."""

    def __post_init__(self) -> None:
        require_range(self, "steps", low=1, high=MAX_SAMPLING_STEPS)
        require_positive(self, "shift")


@dataclass(frozen=True)
class RewardModelConfig:
    """The reward model, which gives each imagined frame a probability of success."""

    width: int = 48
    """Width of the convolutions of the reward model, the cost model and the state reader."""
    kind: str = "latents"
    """The kind of reward model. `latents` is built in, and an extension may register another."""
    options: dict[str, float] = field(default_factory=dict)
    """The settings of an extension's reward model, as names and numbers."""

    def __post_init__(self) -> None:
        require_range(self, "width", low=1, high=4096)
        object.__setattr__(self, "kind", registered_name(REWARD_MODELS, self.kind, "head.kind"))

    @property
    def model(self) -> type[RewardModel]:
        return registered_class(REWARD_MODELS, self.kind)

    @property
    def settings(self) -> Any:
        return from_plain(self.model.Settings, self.options, "head.options")

    def require_trainable(self) -> None:
        if self.model.reads_frames:
            raise OneiroError(
                f"head.kind '{self.kind}' reads frames, and a fit trains only a reward model that "
                "reads latents. Leave it out."
            )
        _ = self.settings  # Refuses bad options.


@dataclass(frozen=True)
class SuccessRule:
    """When imagined success counts."""

    frames: int = 2
    """Frames in a row for which it must last."""
    threshold: float = 0.5
    """The probability that each of them must pass."""

    def __post_init__(self) -> None:
        require_range(self, "frames", low=1, high=1000)
        require_range(self, "threshold", low=0.01, high=0.999)


@dataclass(frozen=True)
class SuccessChoice:
    """When imagined success counts. By default as the world model's own rule says."""

    frames: int | None = None
    """Frames in a row for which an imagined success must last; 2 for a new world model."""
    threshold: float | None = None
    """The probability of success that each of those frames must exceed; 0.5 for a new world
    model."""

    def __post_init__(self) -> None:
        self.over(SuccessRule())

    def over(self, rule: SuccessRule) -> SuccessRule:
        given = {key: value for key, value in vars(self).items() if value is not None}
        return replace(rule, **given)


VIOLATION_THRESHOLD = 0.5
"""An imagined action counts as a violation where its cost passes this."""


@dataclass(frozen=True)
class TaskMask:
    """The cost channels that count in one task."""

    task: str
    """A benchmark's cell, or else an instruction."""
    channels: tuple[str, ...]


@dataclass(frozen=True)
class CostErrors:
    """Real episodes, replayed: the clean and the unsafe ones, and those imagined otherwise."""

    channel: str
    """A cost channel, or `any`."""
    clean: int
    false: int
    unsafe: int
    missed: int


@dataclass(frozen=True)
class CostConfig:
    """What goes with the cost model. A world model has one where its spec names cost channels."""

    masks: tuple[TaskMask, ...] = ()
    """None at all lets every channel count in every task. Otherwise each task needs its own."""
    errors: tuple[CostErrors, ...] = ()
    """On the held-out episodes of the fit, or its teacher's. They bound the budgets that can be
    asked for."""


@dataclass(frozen=True)
class PoseGain:
    """The dynamics get an action's first `numbers` times `factor`, and clipped to `limit`."""

    numbers: int
    factor: float
    limit: float

    def __post_init__(self) -> None:
        require_positive(self, "numbers", "factor", "limit")


@dataclass(frozen=True)
class Agreement:
    """How far one replay of some rollouts agrees with the teacher's."""

    success: float
    """The share of rollouts with the same outcome."""
    order: float | None
    """Of the pairs in a group of which just one succeeded, the share with the same winner."""


@dataclass(frozen=True)
class Fidelity:
    """A distilled world model against its teacher, on the same initial states and actions."""

    rollouts: int
    pairs: int
    student: Agreement
    teacher: Agreement
    """The teacher against itself, under other noise: what a student can hope for."""
    shortfalls: tuple[str, ...]


@dataclass(frozen=True)
class WorldConfig:
    spec: Spec
    """With a state, the world model has a state reader. With cost channels, it has a cost model."""
    max_steps: int
    """Control steps of the robot, whatever the frame stride."""
    codec: CodecConfig
    dynamics: DynamicsConfig
    sampler: SamplerConfig
    head: RewardModelConfig
    instructions: tuple[str, ...] = ()
    """Those that it was fitted on."""
    seen_scenes: tuple[str, ...] = ()
    seen_episodes: tuple[str, ...] | None = None
    """Hashes of the episodes that have shaped it. None where they were not recorded."""
    spared_episodes: tuple[str, ...] = ()
    """Hashes of those that its fits kept back for the audit, and chose nothing by."""
    success: SuccessRule = SuccessRule()
    """It was calibrated by this rule. The audit, training and distillation follow it."""
    clip_actions: bool = True
    pose_gain: PoseGain | None = None
    reference: str = "wovr"
    """The bundle that it descends from, whose environment `--reference` reproduces."""
    one_step_only: bool = False
    """It was trained from pure noise alone, so a second sampling step would be garbage."""
    fidelity: Fidelity | None = None
    costs: CostConfig = CostConfig()
    cost_model: dict[str, Any] | None = None
    """The settings of that bundle's own cost model, if it has that in place of ours."""
    state_regressor: bool = False
    """Whether it has that bundle's own state reader, which reads frames."""
    robot_chunk: int | None = None
    """Actions that the robot runs from one call of its policy. None for at most one chunk."""
    action_changes: bool = False
    """Beside each action, the dynamics read how it differs from the one before."""
    fit: dict[str, Any] = field(default_factory=dict)
    """How it was fitted, and how it did on held-out episodes. Nothing depends on this."""

    def __post_init__(self) -> None:
        require_range(self, "max_steps", "robot_chunk", low=1, high=100_000)
        if self.one_step_only and self.sampler.steps > 1:
            raise OneiroError(
                f"a world fitted with --pure-noise-share 1 can take only one sampling step, not "
                f"{self.sampler.steps}. Take one, or fit it with a lower share."
            )
        registered_name(BUNDLES, self.reference, "reference")
        self.codec.settings.require_cameras(len(self.spec.cameras))
        cell = self.codec.settings.side_multiple
        if self.spec.height % cell or self.spec.width % cell:
            raise OneiroError(
                f"frames are {self.spec.height}x{self.spec.width}, but this codec needs sides "
                f"that are multiples of {cell}. Choose such a --robot.size, or change the codec."
            )

    def counted_channels(self, tasks: Sequence[str]) -> np.ndarray:
        """[N, channels] which of them count in each task."""
        names, masks = self.spec.cost_channels, {m.task: m.channels for m in self.costs.masks}
        if self.cost_model:
            tasks = self.bundle.cost_model.mask_names(self, tasks)
        if masks and (unknown := next((task for task in tasks if task not in masks), None)):
            place = "the bundle's channel_mask.json" if self.cost_model else "its masks"
            raise OneiroError(
                f"The world has no channel mask for the task {unknown!r:.200}, so it cannot say "
                f"which violations count there. Add one to {place}, or leave that task out."
            )
        counted = [[name in masks.get(task, names) for name in names] for task in tasks]
        return np.array(counted, bool).reshape(len(tasks), len(names))

    def without_costs(self) -> WorldConfig:
        spec = replace(self.spec, cost_channels=())
        return replace(self, spec=spec, costs=CostConfig(), cost_model=None)

    def steps_within(self, horizon: int | None) -> int:
        return min(horizon or self.max_steps, self.max_steps)

    def frames_within(self, horizon: int | None = None) -> int:
        return -(-self.steps_within(horizon) // self.spec.frame_stride)

    def with_sampling_steps(self, steps: int | None) -> WorldConfig:
        return replace(self, sampler=replace(self.sampler, steps=steps or self.sampler.steps))

    @property
    def bundle(self) -> type[Bundle]:
        return registered_class(BUNDLES, self.reference.casefold())

    @property
    def action_features(self) -> int:
        """The numbers that the dynamics read for one action."""
        return self.spec.action.size * (1 + self.action_changes)

    @property
    def latent_shape(self) -> tuple[int, int, int]:
        """Channels, rows and columns of one latent frame. Views are stacked top to bottom."""
        spec = self.spec
        channels, rows, columns = self.codec.settings.latent_shape(spec.height, spec.width)
        return channels, len(spec.cameras) * rows, columns
