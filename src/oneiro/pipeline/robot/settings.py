"""Settings of a run whose episodes a person records."""

from __future__ import annotations

import re
from dataclasses import dataclass

from oneiro.core.errors import OneiroError, require_range
from oneiro.data.instructions import task_key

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


@dataclass(frozen=True)
class Robot:
    recording: RecordingSettings
    """With its defaults filled in."""
    chunk: int | None
    """Actions that the robot must run from each call, where LeRobot might run another number."""
