"""Settings of `improve` that both methods have."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from oneiro.core.errors import OneiroError, require_range, require_seed
from oneiro.core.vla import NO_OPTIONS, VlaOptions
from oneiro.envs.options import DEFAULT_OPTIONS, SimulatorOptions
from oneiro.evaluation.settings import BudgetSettings, EvalSettings

MOST_ROUNDS = 100

Method = Literal["residual", "finetune"]


@dataclass(frozen=True, kw_only=True)
class RunSettings(BudgetSettings):
    method: Method = "residual"
    env: str | None = None
    """The real environment, as `eval` takes it. With none, the run is for the robot of --datasets,
    and stops whenever a person must record episodes."""
    policy: str | None = None
    """The policy to improve: a folder or a Hugging Face id. The residual method also takes a
    plug-in or a server's URL."""
    datasets: tuple[Path, ...] = ()
    """Episodes that you already have, demonstrations included. World models learn from them too,
    and the budget is not charged."""
    budget: int = 600
    """Real episodes in all. What measuring leaves is recorded to learn from, in equal shares.
    With no env the default is 400. Fine-tuning's is 3000, or 500 with no env."""
    rounds: int = 3
    """Each records episodes, fits a world model to all so far, and trains in it. Fine-tuning's
    default is 2."""
    seed: int = 0
    """Chooses the scenes, and all else that is random."""
    vla: VlaOptions = NO_OPTIONS
    simulator: SimulatorOptions = DEFAULT_OPTIONS
    eval: dict[str, Any] = field(default_factory=dict)
    demonstrations: dict[str, Any] | None = None
    """Settings of `collect`, for the env's expert before the first round."""
    baseline: dict[str, Any] | None = None
    """Settings of `fit policy`. With no `policy`, it is cloned from those and the datasets."""
    final: dict[str, Any] | None = None
    """With it, the proven policy is measured once more against the first."""
    robot: dict[str, Any] | None = None
    """With no env: the robot's flags for LeRobot, and how its episodes are recorded."""

    def __post_init__(self) -> None:
        require_range(self, "budget", low=1)
        require_range(self, "rounds", low=1, high=MOST_ROUNDS)
        require_seed(self, "seed")

    @property
    def measured_rounds(self) -> list[int]:
        return [self.rounds]

    @property
    def verdicts(self) -> int:
        """How often a new policy is measured against the kept one."""
        return len(self.measured_rounds)


@dataclass(frozen=True, kw_only=True)
class SelectionSettings:
    """The table [selection]. Baselines are cloned until one leaves room for a gain."""

    success: tuple[float, ...] = (0.3, 0.6)
    """The least and the most that it may measure on the validation scenes."""
    episodes: int = 50
    """Validation scenes for each clone."""
    clones: int = 8
    """The most that are tried. If none is in range, the nearest within 10 points is taken."""

    def __post_init__(self) -> None:
        require_range(self, "episodes", "clones", low=1, high=1000)
        if len(self.success) != 2 or not 0 <= self.success[0] <= self.success[1] <= 1:
            raise OneiroError(
                f"success is {list(self.success)}. Give two rates in order, such as [0.3, 0.6]."
            )

    def most_episodes(self, demonstrations: int) -> int:
        """Each clone may have one demonstration more than the last."""
        return demonstrations + self.clones - 1 + self.clones * self.episodes

    def accepts(self, success: float | None) -> bool:
        return success is not None and self.success[0] <= success <= self.success[1]


@dataclass(frozen=True, kw_only=True)
class FinalSettings(EvalSettings):
    init_states: str | None = None
    """As `eval` takes it. The rounds use fresh layouts, and this by default the official ones."""
