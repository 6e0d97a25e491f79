"""What `world.json` holds, and the window that every world works in.

A window is 13 frames: the episode's first frame (the anchor), the 4 latest (the memory), and
8 to generate. The codec turns them into 4 latent frames: anchor, memory, and two generated.
Each frame comes with the action that led to it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from oneiro.core.errors import OneiroError, require_positive, require_range
from oneiro.core.spec import MEMORY_FRAMES, Spec
from oneiro.core.spec import WORLD_FILE as WORLD_FILE

STARTS_FOLDER = "starts"
VIDEOS_FOLDER = "videos"

FRAMES_PER_LATENT = 4
CLEAN_LATENTS, NEW_LATENTS = 2, 2
CHUNK = NEW_LATENTS * FRAMES_PER_LATENT
WINDOW_FRAMES = 1 + MEMORY_FRAMES + CHUNK
PATCH = 2
MAX_SAMPLING_STEPS = 1000
POINT_CELL, WAN_STRIDE = 4, 16


def require_one_way(reference: bool, fp8: bool) -> None:
    if reference and fp8:
        raise OneiroError("--reference computes as WoVR does, which is not in fp8. Leave one out.")


@dataclass(frozen=True)
class LightConfig:
    """The light codec, whose latent is a grid over the picture."""

    channels: int = 16
    """Channels of a latent."""
    fold: int = 4
    """Pixels on a side that are folded into channels before any convolution."""
    encoder_widths: tuple[int, ...] = (64, 96)
    """One width for each resolution. Each after the first halves the picture."""
    decoder_widths: tuple[int, ...] = (48, 96)
    """Likewise, from the finest resolution to the latent's."""

    def __post_init__(self) -> None:
        require_range(self, "channels", "fold", low=1, high=1024)
        widths = self.encoder_widths + self.decoder_widths
        if not 0 < len(self.encoder_widths) == len(self.decoder_widths) <= 8 or min(widths) < 1:
            raise OneiroError(
                "encoder_widths and decoder_widths need the same 1 to 8 entries, all positive."
            )

    @property
    def stride(self) -> int:
        """Pixels on a side of one latent cell."""
        return int(self.fold * 2 ** (len(self.encoder_widths) - 1))


@dataclass(frozen=True)
class PointsConfig:
    """The point codec, whose latent is where a few learned points lie in each frame."""

    count: int = 16
    """Points in a frame."""
    encoder_width: int = 32
    """Width of the convolutions that find them."""
    decoder_width: int = 48
    """Width of the convolutions that draw a frame from them."""
    backdrop: bool = False
    """For one camera that stands still: keep the room as a picture, and draw only what moves."""

    def __post_init__(self) -> None:
        require_range(self, "count", "encoder_width", "decoder_width", low=2, high=1024)


@dataclass(frozen=True)
class WanConfig:
    """The Wan2.2 VAE. The released one has 48 channels, and widths of 160 and 256."""

    channels: int = 48
    """Channels of a latent."""
    encoder_width: int = 24
    """Width of the encoder's first stage."""
    decoder_width: int = 24
    """Width of the decoder's last stage."""

    def __post_init__(self) -> None:
        require_range(self, "channels", "encoder_width", "decoder_width", low=1, high=1024)


@dataclass(frozen=True)
class CodecConfig:
    """How frames become latents. Only the sizes of the chosen kind count."""

    kind: Literal["light", "points", "wan"] = "light"
    """`light` suits any scene. `points` suits a few rigid things before a plain or still
    background, and its dynamics then learn from far less. `wan` is WoVR's, and much the slowest."""
    light: LightConfig = LightConfig()
    points: PointsConfig = PointsConfig()
    wan: WanConfig = WanConfig()

    @property
    def side_multiple(self) -> int:
        """What a frame's height and width must be multiples of."""
        grids = {"light": self.light.stride * PATCH, "wan": WAN_STRIDE * PATCH}
        return grids.get(self.kind, POINT_CELL)

    def latent_shape(self, height: int, width: int) -> tuple[int, int, int]:
        """Channels, rows and columns of one view's latent."""
        if self.kind == "points":  # One patch, whose four cells are the block's four frames.
            return 2 * self.points.count, PATCH, PATCH
        if self.kind == "wan":
            return self.wan.channels, height // WAN_STRIDE, width // WAN_STRIDE
        return self.light.channels, height // self.light.stride, width // self.light.stride


@dataclass(frozen=True)
class DynamicsConfig:
    """The DiT. With velocity prediction and both options off, it is WoVR's."""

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
    """Above 1, steps crowd towards high noise."""
    bf16_timestep: bool = False
    """Round the timestep to bf16, as WoVR's released weights always saw it."""

    def __post_init__(self) -> None:
        require_range(self, "steps", low=1, high=MAX_SAMPLING_STEPS)
        require_positive(self, "shift")


@dataclass(frozen=True)
class HeadConfig:
    """The success head."""

    width: int = 48
    """Width of its convolutions."""

    def __post_init__(self) -> None:
        require_range(self, "width", low=1, high=4096)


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
    """Frames in a row for which it must last; 2 for a new world model."""
    threshold: float | None = None
    """The probability that each of them must pass; 0.5 for a new world model."""

    def __post_init__(self) -> None:
        self.over(SuccessRule())

    def over(self, rule: SuccessRule) -> SuccessRule:
        return replace(
            rule, **{key: value for key, value in vars(self).items() if value is not None}
        )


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
    """What goes with the cost head. A world has one where its spec names cost channels."""

    masks: tuple[TaskMask, ...] = ()
    """None at all lets every channel count in every task. Otherwise each task needs its own."""
    errors: tuple[CostErrors, ...] = ()
    """On the held-out episodes of the fit. They bound the budgets that can be asked for."""


@dataclass(frozen=True)
class UsualCell:
    """The cell of a start that comes with nothing but this instruction."""

    instruction: str
    name: str
    row: int


@dataclass(frozen=True)
class CostModelConfig:
    """CodeWorld-Safe's cost head. The defaults are those of its code."""

    latents: int = CLEAN_LATENTS + NEW_LATENTS
    """How many of the window's it reads, from the first."""
    views: int = 2
    tasks: int = 15
    width: int = 256
    heads: int = 8
    layers: int = 2
    cells: tuple[UsualCell, ...] = ()

    def __post_init__(self) -> None:
        require_range(self, "latents", low=0, high=CLEAN_LATENTS + NEW_LATENTS)
        require_range(self, "views", "heads", "layers", low=1, high=256)
        require_range(self, "tasks", "width", low=1, high=65536)
        if self.width % self.heads:
            raise OneiroError("width must be a multiple of heads.")

    def cell_of(self, instruction: str) -> UsualCell:
        for cell in self.cells:
            if cell.instruction.casefold() == instruction.strip().casefold():
                return cell
        remedy = "Leave that task out" if self.cells else "Download keyframes_v1/meta.npz"
        raise OneiroError(
            f"None of the world's keyframes has the instruction {instruction!r:.200}, so its cost "
            f"head cannot tell which cell is meant. {remedy}."
        )

    def row_of(self, cell: str, row: int) -> int:
        if not 0 <= row < self.tasks:
            raise OneiroError(
                f"The cell {cell!r:.200} has the task_id {row}, but the cost head knows only 0 to "
                f"{self.tasks - 1}. Take the keyframes and the head from one download."
            )
        return row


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
    """A distilled world against its teacher, on the same starts and actions."""

    rollouts: int
    pairs: int
    student: Agreement
    teacher: Agreement
    """The teacher against itself, under other noise: what a student can hope for."""
    shortfalls: tuple[str, ...]


@dataclass(frozen=True)
class WorldConfig:
    spec: Spec
    """With a state, the world has a state reader. With cost channels, it has a cost head."""
    max_steps: int
    """Control steps of the robot, whatever the frame stride."""
    codec: CodecConfig
    dynamics: DynamicsConfig
    sampler: SamplerConfig
    head: HeadConfig
    instructions: tuple[str, ...] = ()
    """Those that it was fitted on."""
    seen_scenes: tuple[str, ...] = ()
    seen_episodes: tuple[str, ...] | None = None
    """Hashes of the episodes that have shaped it. None where they were not recorded."""
    spared_episodes: tuple[str, ...] = ()
    """Hashes of those that its fits kept back for the audit, and chose nothing by."""
    success: SuccessRule = SuccessRule()
    """It was calibrated by this rule. The audit, training and distillation follow it."""
    judge: Literal["latents", "frames", "frames_and_task"] = "latents"
    """What success is read from. WoVR's classifiers read frames."""
    clip_actions: bool = True
    pose_gain: PoseGain | None = None
    reference: Literal["wovr", "codeworld"] = "wovr"
    """Whose environment `--reference` repeats."""
    one_step_only: bool = False
    """It was trained from pure noise alone, so a second sampling step would be garbage."""
    fidelity: Fidelity | None = None
    costs: CostConfig = CostConfig()
    cost_model: CostModelConfig | None = None
    """The cost head is CodeWorld-Safe's, and not one of ours."""
    state_regressor: bool = False
    """Likewise the state reader, which then reads frames."""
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
        if self.codec.kind == "points" and self.codec.points.backdrop and self.spec.cameras[1:]:
            raise OneiroError(
                f"a backdrop is one camera's, but there are {len(self.spec.cameras)}. Choose one "
                "with --cameras, or leave out --codec.points.backdrop."
            )
        cell = self.codec.side_multiple
        if self.spec.height % cell or self.spec.width % cell:
            raise OneiroError(
                f"frames are {self.spec.height}x{self.spec.width}, but this codec needs sides "
                f"that are multiples of {cell}. Choose such a --robot.size, or change the codec."
            )

    def counted_channels(self, tasks: Sequence[str]) -> np.ndarray:
        """[N, channels] which of them count in each task."""
        names, masks = self.spec.cost_channels, {m.task: m.channels for m in self.costs.masks}
        if model := self.cost_model:  # Its masks are by cell, which a recording does not name.
            known = {text.casefold() for text in self.instructions}
            tasks = [model.cell_of(t).name if t.strip().casefold() in known else t for t in tasks]
        if masks and (unknown := next((task for task in tasks if task not in masks), None)):
            place = "the bundle's channel_mask.json" if model else "its masks"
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
    def action_features(self) -> int:
        """The numbers that the dynamics read for one action."""
        return self.spec.action.size * (1 + self.action_changes)

    @property
    def latent_shape(self) -> tuple[int, int, int]:
        """Channels, rows and columns of one latent frame. Views are stacked top to bottom."""
        channels, rows, columns = self.codec.latent_shape(self.spec.height, self.spec.width)
        return channels, len(self.spec.cameras) * rows, columns
