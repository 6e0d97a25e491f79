"""What several packages must know of the residual method."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from oneiro.core.errors import OneiroError, require_range
from oneiro.core.files import read_json
from oneiro.core.spec import WORLD_FILE, ActionSpec
from oneiro.core.vla import NO_OPTIONS, VlaOptions

LATENT_WORLD = "latent_world"
DEFAULT_ENCODER = "facebook/dinov2-small"
# Shares of half an action's range. A target is a whole position and a delta only one step, while a
# gripper must move far to have any effect.
DELTA_BOUND, TARGET_BOUND, GRIPPER_BOUND = 0.3, 0.15, 0.6
# A residual is chosen once for each chunk, so of a longer one only this many actions are run.
MOST_CHUNK = 12
# The type of policy and of strategy that `oneiro.lerobot` adds, and that policy's config.json.
LEROBOT_TYPE = "oneiro"
LEROBOT_CONFIG = {"type": LEROBOT_TYPE}


@dataclass(frozen=True)
class BaseRecord:
    """How a residual or a latent world model finds its base policy, and knows it again."""

    policy: str
    """A folder, absolute or relative to this file; a plug-in's name; or a server's URL."""
    fingerprint: str | None
    """None for another's server, which does not say what it serves."""
    chunk: int
    vla: VlaOptions = NO_OPTIONS
    statistics: str | None = None
    """A hash of a large policy's action statistics."""

    def __post_init__(self) -> None:
        require_range(self, "chunk", low=1, high=4096)

    def is_same(self, other: BaseRecord) -> bool:
        """Wherever each lies. A server does not give its statistics."""
        statistics = {self.statistics, other.statistics} - {None}
        same_weights = self.fingerprint == other.fingerprint
        return same_weights and self.chunk == other.chunk and len(statistics) < 2


def is_latent_world(folder: Path) -> bool:
    with suppress(OneiroError):  # Whatever needs the file says what is wrong with it.
        return read_json(folder / WORLD_FILE).get("format") == f"oneiro.{LATENT_WORLD}"
    return False


def residual_bound(action: ActionSpec) -> np.ndarray:
    """[D] how far a residual may move each number, where an action's range spans -1 to 1."""
    kinds = [action.is_gripper, action.is_absolute]
    return np.select(kinds, [GRIPPER_BOUND, TARGET_BOUND], DELTA_BOUND).astype(np.float32)
