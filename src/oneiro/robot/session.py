"""`session.json`: the episodes that `improve` wants from one sitting at the robot."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from oneiro.core.errors import OneiroError, require_range, require_seed
from oneiro.core.files import read_document, staged_folder, write_document, write_json
from oneiro.core.limits import MotionLimits
from oneiro.core.residual import LEROBOT_CONFIG, BaseRecord
from oneiro.core.spec import Spec
from oneiro.evaluation.comparison.schedule import ROLES, Schedule
from oneiro.policies.folders import own_config
from oneiro.policies.lerobot.names import CONFIG_FILE

SESSION_FILE = "session.json"
# The role of the policy that is not in a trial.
PLAYER = "player"


@dataclass(frozen=True, kw_only=True)
class Session:
    """Its paths are absolute, or relative to its folder."""

    spec: Spec
    """What the residual reads."""
    camera_sizes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The height and width of every camera that the recordings must have."""
    robot_type: str | None = None
    base: BaseRecord
    residual: str | None = None
    chunk: int
    """Actions that are run from each call. A trial's baseline runs its whole chunk."""
    limits: MotionLimits
    exploration: float = 0.0
    """The most noise that an episode has, as a share of the bound."""
    seed: int = 0
    max_steps: int | None = None
    datasets: dict[str, str] = field(default_factory=dict)
    """Where each role's episodes go. With none, nothing is recorded."""
    shares: dict[str, int] = field(default_factory=dict)
    """The rollouts that each task gets."""
    schedule: Schedule | None = None
    """The trials, in place of rollouts."""

    def __post_init__(self) -> None:
        require_range(self, "chunk", low=1, high=self.base.chunk)
        require_range(self, "exploration", low=0, high=0 if self.schedule else 1)
        require_range(self, "max_steps", low=1)
        require_seed(self, "seed")
        self.limits.require_size(self.spec.action.size)
        roles = ROLES if self.schedule else (PLAYER,) if self.shares else ()
        if set(self.datasets) != set(roles):
            raise OneiroError(f"'datasets' must have the keys {list(roles)}.")

    def save(self, folder: Path) -> None:
        """LeRobot takes the folder for a policy's."""
        with staged_folder(folder) as aside:
            write_document(aside / SESSION_FILE, "session", self)
            write_json(aside / CONFIG_FILE, LEROBOT_CONFIG)


def open_session(folder: Path) -> Session:
    """A residual's folder gives a session that plays it and records nothing."""
    if (folder / SESSION_FILE).is_file():
        return read_document(folder / SESSION_FILE, "session", Session)
    config = own_config(folder)
    if config is None or config.residual is None:
        raise OneiroError(
            f"{folder} holds no residual and no {SESSION_FILE}. Give --policy.path a folder that "
            "`oneiro export` wrote, or the one that `oneiro improve` names."
        )
    if config.residual.limits is None:
        raise OneiroError(
            f"{folder} was trained for a simulator, so nothing limits its motion. Improve its base "
            "with `oneiro improve`, on your robot's own demonstrations."
        )
    base, limits = config.residual.base, config.residual.limits
    return Session(spec=config.spec, base=base, residual=".", chunk=config.chunk, limits=limits)
