"""Settings of a run whose episodes a person records."""

from __future__ import annotations

import re
from dataclasses import dataclass

from oneiro.core.errors import OneiroError, require_range
from oneiro.core.limits import MotionLimits
from oneiro.core.spec import Kind
from oneiro.data.instructions import task_key

# What a person's trials have a use for in [eval].
TRIAL_SETTINGS = ("episodes",)
# Those of lerobot's flags that each command sets for itself.
OWN_FLAGS = (
    "--strategy.type", "--policy.path", "--resume", "--fps", "--task", "--dataset.fps",
    "--dataset.root", "--dataset.single_task", "--dataset.num_episodes",
    "--dataset.episode_time_s", "--dataset.reset_time_s", "--policy.n_action_steps",
)  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class RecordingSettings:
    """The table [robot]."""

    flags: tuple[str, ...] = ()
    """For each lerobot command: the robot's type, port and cameras, each as --NAME=VALUE."""
    tasks: tuple[str, ...] = ()
    """The instructions to record and label; by default those of the datasets."""
    episode_seconds: float | None = None
    """By default half as long again as the longest episode of the datasets."""
    reset_seconds: float = 15.0
    """The time to lay out a scene. The residual method only plans with it, and waits for a key."""
    channels: tuple[str, ...] = ()
    """Kinds of violation to label."""
    actions: tuple[Kind, ...] = ()
    """The residual method: what the actions are, where the datasets do not show it."""
    largest_change: float | None = None
    """How far a new policy's actions may lie from the old one's on average, in units of the
    residual's bound. By default 0.9 for a residual, and 2 for a fine-tuned policy."""

    def __post_init__(self) -> None:
        require_range(self, "episode_seconds", low=0.1, high=3600)
        require_range(self, "reset_seconds", low=0, high=3600)
        require_range(self, "largest_change", low=0)
        for flag in self.flags:
            if not re.match(r"--[\w.]+=", flag):
                raise OneiroError(f"flags holds {flag!r:.80}. Write each as --NAME=VALUE.")
            if (name := flag.partition("=")[0]) in OWN_FLAGS:
                raise OneiroError(f"flags holds {name}, which each command sets itself. Remove it.")
        keys = set(map(task_key, self.tasks))
        if len(keys) < len(self.tasks) or "" in keys:
            raise OneiroError("tasks holds an instruction twice, or an empty one. Give each once.")


@dataclass(frozen=True)
class Robot:
    recording: RecordingSettings
    """With its defaults filled in."""
    limits: MotionLimits
    is_limited: bool
    """Whether it runs under Oneiro's own strategy, which keeps the limits. A residual does."""
    chunk: int | None = None
    """Actions that the robot must run from each call, where LeRobot might run another number."""
