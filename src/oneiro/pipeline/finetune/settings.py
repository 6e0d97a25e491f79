"""Settings of `improve` when it fine-tunes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from oneiro.core.errors import require_range
from oneiro.evaluation.comparison.promotion import measured_rounds
from oneiro.pipeline.settings import Method, RunSettings

ROBOT_BUDGET = 500


@dataclass(frozen=True, kw_only=True)
class FinetuneOnlyFlags:
    clone_rounds: tuple[int, ...] = ()
    """Fine-tuning: rounds, counted from 1, that clone their own successes before they train."""
    clone_all: bool = False
    """Fine-tuning: they clone every success so far instead, with those of the datasets."""
    scouting_rounds: tuple[int, ...] = ()
    """Fine-tuning: data-collection rounds, whose policy is not measured and cannot be promoted.
    It records the next round's episodes. The last round is always measured."""


@dataclass(frozen=True, kw_only=True)
class FinetuneRecipe(FinetuneOnlyFlags, RunSettings):
    """Each table but `robot` holds settings of the command of its name."""

    method: Method = "finetune"
    budget: int = 3000
    rounds: int = 2
    collect: dict[str, Any] = field(default_factory=dict)
    clone: dict[str, Any] = field(default_factory=dict)
    fit: dict[str, Any] = field(default_factory=dict)
    keyframes: dict[str, Any] = field(default_factory=dict)
    audit: dict[str, Any] = field(default_factory=dict)
    train: dict[str, Any] = field(default_factory=dict)
    distill: dict[str, Any] | None = None
    """With it, each round trains in a student of its world model."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range(self, "clone_rounds", "scouting_rounds", low=1)

    @property
    def measured_rounds(self) -> list[int]:
        return measured_rounds(self.rounds, self.scouting_rounds)
