"""Settings of `fit world --kind latent`, and of `train` in such a world model."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from oneiro.algorithms.residual.registry import ALGORITHMS
from oneiro.core.errors import OneiroError, require_positive, require_range, require_seed
from oneiro.core.records import from_plain
from oneiro.core.residual import DEFAULT_ENCODER
from oneiro.core.spec import Kind
from oneiro.core.vla import NO_OPTIONS, VlaOptions
from oneiro.evaluation.settings import BudgetSettings
from oneiro.world_model.video.registry import registered_class, registered_name

MOST_BATCH, MOST_ROLLOUT = 65_536, 64


@dataclass(frozen=True, kw_only=True)
class DynamicsSettings:
    steps: int = 1000
    """Optimiser steps for the dynamics, the reward model and the cost model."""
    critic_steps: int = 200
    """Optimiser steps for the critic, on the recorded returns."""
    batch: int = 256
    """Transitions in a step, for each member of the ensemble."""
    learning_rate: float = 2e-3
    """The peak learning rate of the dynamics."""

    def __post_init__(self) -> None:
        require_positive(self, "steps", "critic_steps", "learning_rate")
        require_range(self, "batch", low=1, high=MOST_BATCH)


@dataclass(frozen=True, kw_only=True)
class LatentFitSettings(DynamicsSettings):
    policy: str | None = None
    """The policy that is to be improved: a folder, a Hugging Face id, a plug-in or a server's URL.
    Without it, `train` first fits the model again for the policy that it is given."""
    encoder: Path = Path(DEFAULT_ENCODER)
    """A DINOv2's folder or Hugging Face id."""
    cameras: tuple[str, ...] = ()
    """Cameras that the model reads; by default those that all datasets have."""
    state: bool = True
    """Read the robot's state too, where all datasets record it."""
    actions: tuple[Kind, ...] = ()
    """What the actions are, where the datasets do not say: one kind, or one for each number."""
    cache: Path | None = None
    """A folder in which the image features outlast this fit, for later ones."""
    seed: int = 0
    """Chooses the first weights and the batches."""
    vla: VlaOptions = NO_OPTIONS

    def __post_init__(self) -> None:
        super().__post_init__()
        require_seed(self, "seed")


@dataclass(frozen=True, kw_only=True)
class AlgorithmSettings:
    algorithm: str = "actor_critic"
    """How the residual is trained. An extension may register another way."""
    options: dict[str, float] = field(default_factory=dict)
    """Settings of such an extension, as names and numbers."""
    iterations: int = 600
    """Optimiser steps, each on new imagined rollouts."""
    batch: int = 256
    """Recorded frames that an iteration's rollouts begin from."""
    learning_rate: float = 5e-4
    """The peak learning rate of the residual."""
    rollout: int = 3
    """Chunks that are imagined before the critic takes over."""
    penalty: float = 0.05
    """The weight of the residual's mean square, which pulls it towards zero."""
    imitation: float = 0.15
    """The weight of a behaviour cloning loss towards the residuals of recorded successes."""
    prior: float = 0.3
    """The weight of a real robot's behaviour prior, which its demonstrations give. 0 ignores it."""

    def __post_init__(self) -> None:
        require_positive(self, "iterations", "learning_rate")
        require_range(self, "batch", low=1, high=MOST_BATCH)
        require_range(self, "rollout", low=1, high=MOST_ROLLOUT)
        require_range(self, "penalty", "imitation", "prior", low=0)

    @property
    def algorithm_class(self) -> Any:
        name = registered_name(ALGORITHMS, self.algorithm, "algorithm")
        return registered_class(ALGORITHMS, name)

    def checked_options(self) -> Any:
        """`options` as the algorithm's own `Settings`. This imports the algorithm."""
        kind = self.algorithm_class.Settings
        if self.options and not fields(kind):
            raise OneiroError(f"The algorithm {self.algorithm} takes no options. Leave them out.")
        return from_plain(kind, self.options, "options")


@dataclass(frozen=True, kw_only=True)
class ResidualTrainSettings(BudgetSettings, AlgorithmSettings):
    world: Path | None = None
    """A latent world model's folder or Hugging Face id."""
    policy: str | None = None
    """The base policy, which stays frozen; by default the one that the world model was fitted
    for."""
    ignore_audit: bool = False
    """Train even if the world model fails its audit."""
    seed: int = 0
    """Chooses the first weights and the rollouts."""
    vla: VlaOptions = NO_OPTIONS

    def __post_init__(self) -> None:
        super().__post_init__()
        require_seed(self, "seed")
