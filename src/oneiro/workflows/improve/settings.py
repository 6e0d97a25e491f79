"""Settings of `improve` when it fine-tunes."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from oneiro.core.errors import OneiroError, require_range
from oneiro.episodes.instructions import task_key
from oneiro.evaluation.comparison.promotion import measured_rounds
from oneiro.pipeline.settings import Method, RunSettings, Tables

MOST_ROBOT_TASKS = 50
ROBOT_BUDGET = 500
# Those of lerobot's flags that each command sets for itself.
OWN_FLAGS = (
    "--strategy.type", "--policy.path", "--resume", "--fps", "--task", "--dataset.fps",
    "--dataset.root", "--dataset.single_task", "--dataset.num_episodes",
    "--dataset.episode_time_s", "--dataset.reset_time_s", "--policy.n_action_steps",
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class FinetuningFlags:
    clone_rounds: tuple[int, ...] = ()
    """Fine-tuning: rounds, counted from 1, that clone their own successes before they train."""
    clone_all: bool = False
    """Fine-tuning: they clone every success so far instead, with those of the datasets."""
    scouting_rounds: tuple[int, ...] = ()
    """Fine-tuning: rounds whose policy is not measured, and so cannot be promoted. It records the
    next round's episodes, which show the world where it errs. The last is always measured."""


@dataclass(frozen=True, kw_only=True)
class Loop(FinetuningFlags, RunSettings):
    """These are also flags."""

    method: Method = "finetune"
    policy: Path | None = None
    budget: int = 3000
    rounds: int = 2

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("clone_rounds", "scouting_rounds"):
            if min(numbers := getattr(self, name), default=1) < 1:
                raise OneiroError(f"{name} is {list(numbers)}, but rounds begin at 1.")

    @property
    def measured_rounds(self) -> list[int]:
        return measured_rounds(self.rounds, self.scouting_rounds)


@dataclass(frozen=True, kw_only=True)
class RecordingSettings:
    """How a person records."""

    flags: tuple[str, ...] = ()
    """For each lerobot command: the robot's type, port and cameras, each as --NAME=VALUE."""
    tasks: tuple[str, ...] = ()
    """The instructions to record and judge; by default those of the datasets."""
    episode_seconds: float | None = None
    """By default half as long again as the longest episode of the datasets."""
    reset_seconds: float = 15.0
    channels: tuple[str, ...] = ()
    """Kinds of violation to label."""

    def __post_init__(self) -> None:
        require_range(self, "episode_seconds", low=0.1, high=3600)
        require_range(self, "reset_seconds", low=0, high=3600)
        for flag in self.flags:
            if not re.match(r"--[\w.]+=", flag):
                raise OneiroError(f"flags holds {flag!r:.80}. Write each as --NAME=VALUE.")
            if (name := flag.partition("=")[0]) in OWN_FLAGS:
                raise OneiroError(f"flags holds {name}, which each command sets itself. Remove it.")
        keys = set(map(task_key, self.tasks))
        if len(keys) < len(self.tasks) or "" in keys:
            raise OneiroError("tasks holds an instruction twice, or an empty one. Give each once.")


@dataclass(frozen=True, kw_only=True)
class Recipe(Loop, Tables):
    """Each table but `robot` holds settings of the command of its name."""

    collect: dict[str, Any] = field(default_factory=dict)
    clone: dict[str, Any] = field(default_factory=dict)
    fit: dict[str, Any] = field(default_factory=dict)
    keyframes: dict[str, Any] = field(default_factory=dict)
    audit: dict[str, Any] = field(default_factory=dict)
    train: dict[str, Any] = field(default_factory=dict)
    distill: dict[str, Any] | None = None
    """With it, each round trains in a student of its world."""
    robot: dict[str, Any] | None = None
