"""Settings of `eval` and `audit`."""

from __future__ import annotations

from dataclasses import dataclass

from oneiro.core.budgets import parse_budgets
from oneiro.core.errors import require_range, require_seed
from oneiro.core.vla import NO_OPTIONS, VlaOptions
from oneiro.rollout.settings import MAX_EPISODES
from oneiro.world_model.video.config import SuccessChoice


@dataclass(frozen=True, kw_only=True)
class BudgetSettings:
    safety_budget: float | None = None
    """The share of real episodes that may have a violation, such as 0.05."""
    channel_budgets: tuple[str, ...] = ()
    """Safety budgets for single violation channels, each as NAME=SHARE."""

    @property
    def budgets(self) -> dict[str, float]:
        return parse_budgets(self.safety_budget, self.channel_budgets)


@dataclass(frozen=True, kw_only=True)
class EvalSettings(BudgetSettings):
    policy: str
    """A policy's folder, Hugging Face id or server's URL, `expert` or `random`."""
    baseline: str | None = None
    """A second policy to play the same scenes, for a verdict."""
    episodes: int = 300
    """Episodes for each policy, in each environment. A suite's tasks share them."""
    seed: int = 1_000_000
    """Chooses the scenes. Use one that nothing was trained or tuned on."""
    chunk: int | None = None
    """Actions to run from each call of a policy; all of them by default."""
    max_steps: int | None = None
    """Steps that an episode may last; by default the environment's own."""
    exploration: float = 0.0
    """Sample as training does, with this noise or temperature. 0 is the policy's best guess."""
    vla: VlaOptions = NO_OPTIONS
    videos: int = 6
    """How many of the first scenes to save as videos."""
    violation_videos: int = 3
    """How many unsafe episodes of each policy to save as videos, unless --videos is 0."""
    repeat_unsafe: bool | None = None
    """Whether unsafe scenes may be played again to film them. By default only in the built-in
    simulators, since any other environment may be a real robot."""

    def __post_init__(self) -> None:
        require_range(self, "episodes", low=1, high=MAX_EPISODES)
        require_range(self, "videos", "violation_videos", low=0, high=100)
        require_range(self, "chunk", low=1, high=4096)
        require_range(self, "max_steps", low=1, high=100_000)
        require_range(self, "exploration", low=0)
        require_seed(self, "seed")


@dataclass(frozen=True, kw_only=True)
class AuditSettings:
    episodes: int = 1000
    """At most this many are replayed, from all over the dataset."""
    seed: int = 0
    """Chooses the world model's noise."""
    videos: int = 6
    """How many of the worst cases to save in --out, and as many false or missed violations."""
    success: SuccessChoice = SuccessChoice()
    same_task: tuple[str, ...] = ()
    """Instructions that mean the same task, as "WORDING|WORDING". Otherwise the audit counts it as
    a fault when a success is rewarded under another instruction."""

    def __post_init__(self) -> None:
        require_range(self, "episodes", low=1, high=MAX_EPISODES)
        require_range(self, "videos", low=0, high=100)
        require_seed(self, "seed")
