"""Settings of `improve`."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from oneiro.core.errors import OneiroError, require_range, require_seed
from oneiro.core.vla import NO_OPTIONS, VlaOptions
from oneiro.evaluation.settings import BudgetSettings

MOST_ROUNDS = 100


@dataclass(frozen=True, kw_only=True)
class Loop(BudgetSettings):
    """These are also flags."""

    env: str | None = None
    """The real environment. Required, here or in the recipe."""
    policy: Path | None = None
    """The folder or Hugging Face id of the policy to improve. Required, here or in the recipe."""
    datasets: tuple[Path, ...] = ()
    """Episodes that you already have. Worlds learn from them too, and the budget is not charged."""
    budget: int = 3000
    """Real episodes in all. What the evaluations leave is recorded, in equal shares."""
    rounds: int = 2
    """Each records episodes, refits the world, trains and evaluates."""
    clone_rounds: tuple[int, ...] = ()
    """Rounds, counted from 1, that clone their own successes before they train."""
    seed: int = 0
    """Chooses the scenes, and all else that is random."""
    vla: VlaOptions = NO_OPTIONS

    def __post_init__(self) -> None:
        require_range(self, "budget", low=1)
        require_range(self, "rounds", low=1, high=MOST_ROUNDS)
        require_seed(self, "seed")
        if min(self.clone_rounds, default=1) < 1:
            raise OneiroError(f"clone_rounds is {list(self.clone_rounds)}, but rounds begin at 1.")


@dataclass(frozen=True, kw_only=True)
class Recipe(Loop):
    """Each table holds settings of the command of its name."""

    collect: dict[str, Any] = field(default_factory=dict)
    clone: dict[str, Any] = field(default_factory=dict)
    fit: dict[str, Any] = field(default_factory=dict)
    keyframes: dict[str, Any] = field(default_factory=dict)
    audit: dict[str, Any] = field(default_factory=dict)
    train: dict[str, Any] = field(default_factory=dict)
    eval: dict[str, Any] = field(default_factory=dict)
