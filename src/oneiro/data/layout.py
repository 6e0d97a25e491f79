"""Names and places in a LeRobot dataset, and in what Oneiro adds to one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from oneiro.core.errors import require_positive
from oneiro.core.spec import Spec

INFO = "meta/info.json"
STATS = "meta/stats.json"
TASKS = "meta/tasks.parquet"
V2_TASKS, V2_EPISODES = "meta/tasks.jsonl", "meta/episodes.jsonl"
MODALITY = "meta/modality.json"
FLAGS, LABELS = "success.csv", "oneiro-labels.json"
ORIGIN = "meta/oneiro.json"
DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
EPISODES_PATH = "meta/episodes/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
FILES_PER_CHUNK = 1000

ACTION = "action"
STATE = "observation.state"
SUCCESS = "next.success"
VIOLATION_PREFIX = "next.violation."
# The names that are read, in order of preference: LeRobot's own, then those of openpi and others.
ACTION_KEYS, STATE_KEYS = (ACTION, "actions"), (STATE, "state")
REWARD_KEYS = ("next.reward", "reward", "rewards")

# Extra columns of the episode table.
SCENE_SEED, SCENE_NUMBER, REPLAY = "oneiro/seed", "oneiro/scene", "oneiro/replay"


def is_made_up(action_names: Sequence[str]) -> bool:
    """Whether they only count the numbers, since the dataset or the environment gave no names."""
    return action_names[0] == "0" or action_names[0].removesuffix(".0") in ACTION_KEYS


@dataclass(frozen=True)
class Origin:
    """What `meta/oneiro.json` holds: the facts that LeRobot's own files have no place for."""

    env: str
    spec: Spec
    max_steps: int
    settings: dict[str, Any]
    observed_every: int = 1
    """Frames and states were taken at one step in this many. The rows between repeat them."""
    chunk: int | None = None
    """Actions from each call of the policy that played. None for a script, or if not known."""

    def __post_init__(self) -> None:
        require_positive(self, "max_steps", "observed_every", "chunk")
