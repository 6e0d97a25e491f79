"""Settings of `improve`."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from oneiro.core.errors import OneiroError, require_range, require_seed
from oneiro.core.vla import NO_OPTIONS, VlaOptions
from oneiro.envs.options import DEFAULT_OPTIONS, SimulatorOptions
from oneiro.evaluation.promotion import measured_rounds
from oneiro.evaluation.settings import BudgetSettings, EvalSettings
from oneiro.evaluation.tasks import task_key

MOST_ROUNDS, MOST_ROBOT_TASKS = 100, 50
ROBOT_BUDGET = 500
# Those of lerobot's flags that each command sets for itself.
OWN_FLAGS = (
    "--strategy.type", "--policy.path", "--resume", "--fps", "--task", "--dataset.fps",
    "--dataset.root", "--dataset.single_task", "--dataset.num_episodes",
    "--dataset.episode_time_s", "--dataset.reset_time_s", "--policy.n_action_steps",
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Loop(BudgetSettings):
    """These are also flags."""

    env: str | None = None
    """The real environment. Without one, the run stops whenever a person must record episodes."""
    policy: Path | None = None
    """The folder or Hugging Face id of the policy to improve. Required, unless the recipe has
    a [baseline] to clone."""
    datasets: tuple[Path, ...] = ()
    """Episodes that you already have. Worlds learn from them too, and the budget is not charged."""
    budget: int = 3000
    """Real episodes in all, or 500 with no env. What the evaluations leave is recorded, in equal
    shares."""
    rounds: int = 2
    """Each records episodes, refits the world, trains and evaluates."""
    clone_rounds: tuple[int, ...] = ()
    """Rounds, counted from 1, that clone their own successes before they train."""
    clone_all: bool = False
    """They clone every success so far instead, with those of the datasets."""
    scouting_rounds: tuple[int, ...] = ()
    """Rounds whose policy is not measured, and so cannot be promoted. It records the next round's
    episodes, which show the world where it errs. The last round is always measured."""
    match_policy: bool = False
    """Each round's world learns to draw for the policy that it will train, as with `fit world
    --match-policy`."""
    seed: int = 0
    """Chooses the scenes, and all else that is random."""
    vla: VlaOptions = NO_OPTIONS
    simulator: SimulatorOptions = DEFAULT_OPTIONS

    def __post_init__(self) -> None:
        require_range(self, "budget", low=1)
        require_range(self, "rounds", low=1, high=MOST_ROUNDS)
        require_seed(self, "seed")
        for name in ("clone_rounds", "scouting_rounds"):
            if min(numbers := getattr(self, name), default=1) < 1:
                raise OneiroError(f"{name} is {list(numbers)}, but rounds begin at 1.")

    @property
    def measured_rounds(self) -> list[int]:
        return measured_rounds(self.rounds, self.scouting_rounds)

    @property
    def verdicts(self) -> int:
        return len(self.measured_rounds)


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
class FinalSettings(EvalSettings):
    init_states: str | None = None
    """As `eval` takes it. The rounds use fresh layouts, and this by default the official ones."""


@dataclass(frozen=True, kw_only=True)
class Recipe(Loop):
    """Each table but `robot` and `coach` holds settings of the command of its name."""

    collect: dict[str, Any] = field(default_factory=dict)
    clone: dict[str, Any] = field(default_factory=dict)
    fit: dict[str, Any] = field(default_factory=dict)
    keyframes: dict[str, Any] = field(default_factory=dict)
    audit: dict[str, Any] = field(default_factory=dict)
    train: dict[str, Any] = field(default_factory=dict)
    eval: dict[str, Any] = field(default_factory=dict)
    distill: dict[str, Any] | None = None
    """With it, each round trains in a student of its world."""
    coach: dict[str, Any] | None = None
    """With it, each round trains a coach in the policy's place, which then teaches the policy."""
    robot: dict[str, Any] | None = None
    demonstrations: dict[str, Any] | None = None
    """Settings of `collect`, for the env's expert before the first round."""
    baseline: dict[str, Any] | None = None
    """Settings of `fit policy`. With no `policy`, it is cloned from those and the datasets."""
    final: dict[str, Any] | None = None
    """With it, the proven policy is measured once more against the first."""
