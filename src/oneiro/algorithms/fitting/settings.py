"""Settings of `fit policy`, `fit world` and `distill`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from oneiro.algorithms.fitting.robot import RobotSettings
from oneiro.core.errors import OneiroError, require_positive, require_range, require_seed
from oneiro.core.spec import Kind
from oneiro.core.vla import NO_OPTIONS, VlaOptions
from oneiro.policies.config import MiniSize, VlaSize
from oneiro.policies.registry import BUILT_IN, require_creatable
from oneiro.world_model.video.codecs.config import CodecConfig
from oneiro.world_model.video.config import (
    DynamicsConfig,
    RewardModelConfig,
    SamplerConfig,
    SuccessChoice,
)


@dataclass(frozen=True, kw_only=True)
class CloneSettings:
    init: Path | None = None
    """A policy's folder or Hugging Face id to start from. It keeps its own architecture, cameras,
    state, statistics and size."""
    architecture: str = BUILT_IN
    """The architecture of a new policy: the built-in `mini`, or `openvla_oft` or `pi05`, which have
    defaults of their own."""
    adapter_rank: int | None = None
    """With --init: OpenVLA-OFT learns adapters of this rank, and pi0.5 only its expert. 0 trains
    every weight. By default 32 for a policy of more than 0.5 B weights, and otherwise 0."""
    cameras: tuple[str, ...] = ()
    """Cameras that the policy sees; all by default."""
    state: bool = False
    """Let the policy read the robot's state. `train` then needs a world model with a state
    reader."""
    actions: tuple[Kind, ...] = ()
    """What the actions are, where the datasets do not say: one kind, or one for each number."""
    successes_only: bool = False
    """Leave out the episodes that failed."""
    every: int | None = None
    """Learn from one frame in this many. By default that is the chunk of the policy that played
    the episodes, since it chose nothing at the frames between. It is 1 for demonstrations."""
    steps: int = 1500
    """Optimiser steps."""
    batch: int = 32
    """Frames in a step."""
    rate: float = 5e-3
    """Peak learning rate."""
    shift: int = 4
    """Frames are shifted at random by up to this many pixels, so that few episodes go further."""
    pixel_noise: float = 8.0
    """The standard deviation of noise on each pixel, in levels. A world model's frames are never
    exact either."""
    seed: int = 0
    """Chooses the first weights and the batches."""
    size: MiniSize = MiniSize()
    vla_size: VlaSize = VlaSize()
    vla: VlaOptions = NO_OPTIONS

    def __post_init__(self) -> None:
        require_positive(self, "every", "steps", "batch", "rate")
        require_range(self, "shift", "pixel_noise", "adapter_rank", low=0)
        require_creatable(self.architecture, self.state)
        require_seed(self, "seed")


@dataclass(frozen=True)
class Stage:
    """How one part of the world model is trained."""

    steps: int
    """Optimiser steps, unless --minutes ends the stage sooner."""
    batch: int
    """Examples in a step on a GPU. It is halved until it fits. A CPU takes an eighth, since it
    needs the steps more."""
    rate: float
    """Peak learning rate."""

    def __post_init__(self) -> None:
        require_positive(self, "steps", "batch", "rate")


@dataclass(frozen=True, kw_only=True)
class WorldTraining:
    """What `fit world` and `distill` share."""

    minutes: float | None = None
    """Stop after about this long, reading the data included."""
    seed: int = 0
    """Chooses the first weights and the batches."""
    memory_noise: float = 0.15
    """The most noise that training mixes into the memory, so that errors do not build up."""
    pure_noise_share: float = 0.9
    """The share of training that starts from pure noise, as one-step sampling does. At 1, the world
    model can never take more steps."""
    huber: float | None = None
    """The threshold of a Huber loss for the dynamics. With it, the world model imagines the
    likelier of two outcomes instead of their mean."""
    head_noise: float = 0.15
    """The standard deviation of noise on the latents that the reward model learns from."""
    muon: bool = True
    """Train hidden matrices with Muon instead of AdamW."""
    weight_decay: float = 0.02
    """Weight decay of the dynamics' matrices under Muon. Raise it if they overfit a small
    dataset."""
    cpu_bf16: bool = False
    """Train in mixed precision on a CPU with AVX-512 BF16, as a GPU always does. It is faster."""
    success: SuccessChoice = SuccessChoice()
    sampler: SamplerConfig = SamplerConfig()
    head: RewardModelConfig = RewardModelConfig()
    codec_fit: Stage = Stage(steps=7000, batch=256, rate=4e-3)
    dynamics_fit: Stage = Stage(steps=20000, batch=256, rate=5e-3)
    head_fit: Stage = Stage(steps=3000, batch=512, rate=2e-3)

    def __post_init__(self) -> None:
        require_positive(self, "minutes", "huber")
        require_range(self, "memory_noise", "pure_noise_share", "head_noise", low=0, high=1)
        require_range(self, "weight_decay", low=0, high=10)
        require_seed(self, "seed")
        if self.head != RewardModelConfig(self.head.width):  # The default needs no import of torch.
            self.head.require_trainable()


@dataclass(frozen=True, kw_only=True)
class WorldFitSettings(WorldTraining):
    init: Path | None = None
    """The folder or Hugging Face id of a world model, a WoVR bundle or Wan2.2-TI2V-5B to start
    from. It keeps its sizes, sampler and codec, and the rest trains on. A world model also keeps
    its cameras and its --robot settings. Given new ones, it may be another robot's."""
    cameras: tuple[str, ...] = ()
    """Cameras that the world model imagines; by default all, or those of --init."""
    robot: RobotSettings = RobotSettings()
    train_codec: bool = False
    """With --init: the codec trains on too, as other cameras need. Not for a large world model."""
    train_decoder: bool = False
    """With --init: train only the codec's decoder, so that the latents and what the dynamics know
    of them stay valid. Not for the Wan VAE."""
    new_actions: bool | None = None
    """With --init: replace the layers that read actions. By default, where the actions differ."""
    map_actions: bool = False
    """With --init: keep the action layers, and first fit a linear map from the new actions to the
    old ones. It suits a similar robot with other conventions, such as absolute targets in place of
    deltas."""
    new_head: bool = False
    """With --init: begin the reward model afresh, as --head.kind says. New tasks need that."""
    adapter_rank: int | None = None
    """With --init: train only adapters of this rank in the dynamics, and merge them. 0 trains
    every weight. By default 64 for dynamics of more than 0.5 B weights, and otherwise 0."""
    ema: float = 0.0
    """End with a moving average of the dynamics' weights, which keeps this share at each step."""
    calibrate: bool = True
    """Calibrate the reward model on the outcomes of held-out episodes."""
    costs: bool = True
    """Fit a cost model too, where the datasets record violations. It trains as --head-fit says."""
    most_false_violations: float | None = None
    """Make the cost model flag at most this share of the clean held-out episodes, so that it can
    resolve a low budget. It then misses more."""
    channel_mask: Path | None = None
    """A JSON file that lists, under each instruction, the cost channels that count in that task.
    By default all do."""
    state: bool = True
    """Fit a state reader too, where the datasets record the robot's state."""
    recompute: bool | None = None
    """Gradient checkpointing; by default where the GPU would have no room without it."""
    cache: Path | None = None
    """A folder in which the latents outlast this fit, for others with the same codec."""
    videos: int = 4
    """Held-out episodes to film, real beside imagined."""
    codec: CodecConfig = CodecConfig()
    dynamics: DynamicsConfig = DynamicsConfig()

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "adapter_rank", low=0, high=1024)
        require_range(self, "ema", low=0, high=0.99999)
        require_range(self, "most_false_violations", low=0, high=1)
        require_range(self, "videos", low=0, high=100)
        for name in ("train_decoder", "map_actions"):
            if getattr(self, name) and not self.init:
                raise OneiroError(f"{name} needs a world to start from. Give one as --init.")
        if self.train_decoder and self.train_codec:
            raise OneiroError("train_codec trains the decoder too. Leave out one of the two.")
        if self.map_actions and self.new_actions is not None:
            raise OneiroError("map_actions decides the action layers. Leave out new_actions.")

    def going_on_from(self, world: Path) -> WorldFitSettings:
        """For a world model that these settings have already taken to the robot."""
        return replace(
            self, init=world, new_actions=None, map_actions=False, train_codec=False,
            train_decoder=False, new_head=False,
        )  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class DistillSettings(WorldTraining):
    minutes: float | None = None
    """Imagine and fit for about this long. The fidelity report comes on top."""
    memory_noise: float = 0.08
    """The most noise that training mixes into the memory, so that errors do not build up."""
    pure_noise_share: float = 1.0
    """The share of training that starts from pure noise. At 1 the student can sample in only one
    step, so with more --sampler.steps the default is 0.9."""
    huber: float | None = 0.1
    """The threshold of a Huber loss for the dynamics. With it, the student imagines the teacher's
    likelier outcome instead of a blur of several."""
    head_noise: float = 0.1
    """The standard deviation of noise on the latents that the reward model learns from."""
    policy: Path | None = None
    """A policy whose rollouts in the teacher are learned from."""
    starts: Path | None = None
    """Where those rollouts begin; by default the teacher's own initial states."""
    rollouts: int = 8000
    """Episodes that the teacher imagines for the student."""
    exploration: float = 0.08
    """The standard deviation of the noise on each chunk of actions, where an action spans -1 to 1.
    OpenVLA-OFT and pi0.5 explore as in `train` at the default, and otherwise in proportion."""
    fidelity_groups: int = 64
    """Held-out initial states of the fidelity report. Each is played eight times."""
    encoder_widths: tuple[int, ...] = (64, 96, 128)
    """The widths of the light encoder that replaces the Wan VAE, one for each of 1 to 5
    resolutions."""
    decoder_widths: tuple[int, ...] = (48, 96, 128)
    """The decoder's widths, from the finest resolution to the latent's."""
    adapter_rank: int | None = None
    """Train only adapters of this rank in the dynamics, and merge them. 0 trains every weight.
    By default 64 for dynamics of more than 0.5 B weights, and otherwise 0."""
    dynamics_fit: Stage = Stage(steps=3000, batch=512, rate=5e-4)
    vla: VlaOptions = NO_OPTIONS

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "rollouts", low=2, high=1_000_000)
        require_range(self, "fidelity_groups", low=1, high=4096)
        require_range(self, "adapter_rank", low=0, high=1024)
        require_positive(self, "exploration")
        if len(self.encoder_widths) > 5:
            raise OneiroError(
                "encoder_widths may have at most 5 entries: the latent is 16 x smaller."
            )


def student_defaults(table: dict[str, Any]) -> dict[str, Any]:
    """A student that is to sample in several steps must also learn from less than pure noise."""
    sampler = table.get("sampler")
    several = isinstance(sampler, dict) and sampler.get("steps", 1) != 1
    return {"pure_noise_share": WorldTraining.pure_noise_share} if several else {}
