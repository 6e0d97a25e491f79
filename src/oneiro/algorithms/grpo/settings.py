"""Settings of `train`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from oneiro.algorithms.lagrangian import Gains
from oneiro.core.budgets import parse_budgets
from oneiro.core.errors import (
    OneiroError,
    SettingError,
    require_positive,
    require_range,
    require_seed,
)
from oneiro.core.vla import NO_OPTIONS, VlaOptions
from oneiro.world_model.video.config import MAX_SAMPLING_STEPS, SuccessChoice, require_one_way

MAY_CHANGE_ON_RESUME = (
    # These decide when a run stops and what it keeps, but never what it learns.
    "iterations", "hours", "patience", "checkpoint_every", "keep_checkpoints", "eval", "memory",
    "protocol", "ignore_audit",
    # The policy's fingerprints cover what these decide.
    "vla.tokenizer", "vla.statistics", "vla.relative",
)  # fmt: skip

Offload = Literal["never", "update", "always"]


@dataclass(frozen=True)
class LossSettings:
    """The clipped objective."""

    ratio: Literal["token", "action", "chunk"] = "chunk"
    """What one probability ratio covers."""
    clip_low: float = 0.2
    """The probability ratio is clipped below at 1 minus this."""
    clip_high: float = 0.28
    """The probability ratio is clipped above at 1 plus this."""
    dual_clip: float | None = None
    """Caps the loss of one entry at this many times its advantage."""

    def __post_init__(self) -> None:
        require_range(self, "clip_low", low=0, high=1)
        require_positive(self, "clip_high", "dual_clip")


@dataclass(frozen=True)
class GrpoSettings:
    """How the policy learns."""

    groups: int = 16
    """Initial states drawn in an iteration."""
    group_size: int = 8
    """Rollouts from each initial state."""
    exploration: float = 0.08
    """The built-in policy: the standard deviation of the noise on a chunk, where an action spans
    -1 to 1. OpenVLA-OFT: the temperature. pi0.5: the level of Flow-SDE's noise."""
    shared_noise: bool = False
    """pi0.5: one draw for all of a chunk's actions. Separate draws mostly cancel over a chunk."""
    rate: float = 3e-4
    """Adam's learning rate."""
    betas: tuple[float, ...] = (0.9, 0.999)
    """Adam's beta1 and beta2."""
    epsilon: float = 1e-8
    """Adam's epsilon."""
    weight_decay: float = 0.0
    """AdamW's weight decay."""
    kl: float = 0.02
    """The trust region: the weight of a penalty on the KL divergence of a whole chunk from the
    starting policy's, averaged over the action dimensions."""
    kl_per_step: bool = False
    """Penalise each step's KL divergence instead, which is far weaker. A stored run of format
    version 1 resumes with this."""
    decay: tuple[int, ...] = ()
    """Two iterations, between which the learning rate falls to a twentieth. It does not follow
    --iterations, so that a run can be extended without changing its past."""
    epochs: int = 2
    """Passes over an iteration's chunks."""
    minibatches: int = 4
    """Optimiser steps in a pass."""
    deviation_floor: float = 1.0
    """The least standard deviation by which a group's scores are divided. At 1 they are only
    centred, so one false success is not magnified."""
    train_vision: bool = True
    """Train the policy's image encoder too."""
    pixel_noise: float = 8.0
    """The standard deviation, in levels, of noise on the frames that the policy sees while it
    explores. It hides the fine detail in which imagined frames differ from real ones."""
    loss: LossSettings = LossSettings()

    def __post_init__(self) -> None:
        if self.group_size < 2:
            raise SettingError(
                f"group_size is {self.group_size}, but must be at least 2: "
                "GRPO learns by comparing rollouts from one initial state."
            )
        require_range(self, "groups", "group_size", "epochs", "minibatches", low=1, high=4096)
        require_positive(self, "exploration", "rate", "epsilon")
        require_range(self, "deviation_floor", "pixel_noise", "weight_decay", "kl", low=0)
        if len(self.betas) != 2 or not all(0 <= beta < 1 for beta in self.betas):
            raise SettingError(f"betas is {list(self.betas)}, but must be two numbers in [0, 1).")
        if self.decay and not (len(self.decay) == 2 and 0 <= self.decay[0] < self.decay[1]):
            raise SettingError(f"decay is {list(self.decay)}, but must be two rising iterations.")


@dataclass(frozen=True)
class SafetySettings:
    """How a safety budget is kept."""

    rule: Literal["oneiro", "codeworld"] = "oneiro"
    """`codeworld` is CodeWorld-Safe's exact rule, for success too. Its budget is a mean cost, by
    default half of the first iteration's."""
    proportional: float | None = None
    """The proportional gain of the Lagrange multipliers' controller: 2, or 0 for `codeworld`."""
    integral: float | None = None
    """The controller's integral gain: 0.2, or 2 for `codeworld`."""
    cap: float | None = None
    """The most that a Lagrange multiplier may be: 3, or 5 for `codeworld`."""
    failure_cost: float = 0.5
    """The share of a violation that a clean failure is charged, so that idling does not pay."""

    def __post_init__(self) -> None:
        require_range(self, "proportional", "integral", "cap", low=0, high=10**6)
        require_range(self, "failure_cost", low=0, high=1)

    @property
    def budgets_are_rates(self) -> bool:
        """Whether a budget is a share of episodes, which real ones can measure."""
        return self.rule == "oneiro"

    def gains(self, defaults: Gains) -> Gains:
        given = {name: getattr(self, name) for name in vars(defaults)}
        return replace(defaults, **{k: v for k, v in given.items() if v is not None})


@dataclass(frozen=True)
class ValidationSettings:
    """The periodic evaluation during training. Nothing is learned from its episodes."""

    env: str | None = None
    """The real environment. Without one, training needs no simulator."""
    every: int = 50
    """Iterations between evaluations. Each also imagines episodes without exploration."""
    episodes: int = 100
    """Episodes in an evaluation."""
    seed: int = 500_000
    """Chooses the scenes. Keep another seed for the final `eval`."""
    stop_gap: float = 0.2
    """Stop once imagined success leads measured success by this much more than it did at first.
    1 never stops."""

    def __post_init__(self) -> None:
        require_range(self, "stop_gap", low=0, high=1)
        require_range(self, "every", low=1)
        require_range(self, "episodes", low=1, high=10_000)
        require_seed(self, "seed")


@dataclass(frozen=True)
class MemorySettings:
    """Each is chosen from the GPU's size unless it is given. None changes what is learned."""

    micro_batch: int | None = None
    """Chunks in one backward pass."""
    recompute: bool | None = None
    """Gradient checkpointing."""
    offload: Offload | None = None
    """`update` moves the world model to the host during the update. `always` also swaps the world
    model and the policy for every chunk."""
    sharded: bool | None = None
    """Under torchrun: FSDP2, as for training all of OpenVLA-OFT, and not DDP."""

    def __post_init__(self) -> None:
        require_range(self, "micro_batch", low=1)


@dataclass(frozen=True)
class BundlePaths:
    """For CodeWorld-Safe's downloads that lie apart. The world model is then that of its DiT."""

    vae: Path | None = None
    """Wan2.2_VAE.pth, or a folder or Hugging Face id that has it."""
    data: Path | None = None
    """The download that has keyframes_v1 and scoring."""


@dataclass(frozen=True)
class FinalProtocol:
    """What `eval --recipe` measures with. Training never reads it."""

    env: str | None = None
    """The real environment."""
    episodes: int | None = None
    """Episodes for each policy."""
    max_steps: int | None = None
    """Steps that an episode may last."""
    exploration: float | None = None
    """The noise or temperature of the policies."""
    published: tuple[float, ...] = ()
    """Published success rates under this protocol, before and after training."""

    def __post_init__(self) -> None:
        require_range(self, "published", low=0, high=1)
        if len(self.published) not in (0, 2):
            raise SettingError("published must be two success rates: before and after.")


@dataclass(frozen=True, kw_only=True)
class TrainSettings:
    policy: Path | None = None
    """The policy's folder or Hugging Face id. Required, here or in the recipe."""
    world: Path | None = None
    """The world model to train in. Required, here or in the recipe."""
    starts: Path | None = None
    """Initial states from `oneiro keyframes`, or CodeWorld-Safe's keyframes; by default the world
    model's own."""
    iterations: int = 200
    """Stop after this many iterations in all."""
    hours: float | None = None
    """Stop once training has taken this long in all."""
    seed: int = 0
    """Chooses the initial states, the exploration and the world model's noise."""
    safety_budget: float | None = None
    """The share of episodes that may have a violation, such as 0.05. It needs a cost model.
    With a cost model and no budget, each channel is held to half of its rate at the start."""
    channel_budgets: tuple[str, ...] = ()
    """Safety budgets for single violation channels, each as NAME=SHARE."""
    keyframe_share: float = 0.0
    """The share of groups that begin at a keyframe instead of an episode's start."""
    even_starts: bool = False
    """Ignore --keyframe-share, and draw every initial state equally often, as WoVR does."""
    drop_decided: bool = True
    """Never draw a keyframe at which the world model would reward holding still."""
    adapter_rank: int = 32
    """OpenVLA-OFT: the rank of its LoRA adapters. 0 trains every weight."""
    horizon: int | None = None
    """Steps that an imagined episode may last; by default as many as a real one. A world model's
    errors build up, so its latest successes are its least true."""
    sampling_steps: int | None = None
    """Denoising steps for each chunk; by default the world model's own. Fewer are faster."""
    fp8: bool = False
    """Round the dynamics' matrix products to fp8: faster for a large world model, and less
    exact."""
    reference: bool = False
    """Imagine and reward exactly as WoVR's environment does, with all its quirks."""
    ignore_audit: bool = False
    """Train even in a world model that failed its audit."""
    patience: int = 8
    """Stop after this many iterations in a row with nothing to learn from."""
    checkpoint_every: int = 25
    """Iterations between checkpoints."""
    keep_checkpoints: int = 20
    """How many checkpoints to keep. Older ones are deleted."""
    success: SuccessChoice = SuccessChoice()
    bundle: BundlePaths = BundlePaths()
    grpo: GrpoSettings = GrpoSettings()
    safety: SafetySettings = SafetySettings()
    eval: ValidationSettings = ValidationSettings()
    vla: VlaOptions = NO_OPTIONS
    memory: MemorySettings = MemorySettings()
    protocol: FinalProtocol = FinalProtocol()

    def __post_init__(self) -> None:
        require_positive(self, "iterations", "hours", "horizon", "patience")
        require_positive(self, "checkpoint_every", "keep_checkpoints")
        require_range(self, "keyframe_share", low=0, high=1)
        require_range(self, "adapter_rank", low=0, high=1024)
        require_range(self, "sampling_steps", low=1, high=MAX_SAMPLING_STEPS)
        require_seed(self, "seed")
        require_one_way(self.reference, self.fp8)
        if self.constrained and self.reference:
            raise OneiroError("--reference is WoVR's way, which knows no costs. Leave one out.")
        if self.safety.rule == "codeworld" and self.channel_budgets:
            raise OneiroError("--safety.rule codeworld has no --channel-budgets. Leave one out.")

    @property
    def budgets(self) -> dict[str, float]:
        return parse_budgets(self.safety_budget, self.channel_budgets)

    @property
    def constrained(self) -> bool:
        return bool(self.budgets) or self.safety.rule == "codeworld"

    @property
    def borrows_rules(self) -> bool:
        """Whether episodes go by another's rules, in which a keyframe is a start like any other."""
        return self.reference or self.safety.rule == "codeworld"
