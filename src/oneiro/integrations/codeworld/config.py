"""The settings of CodeWorld-Safe's world model that its files do not state."""

from __future__ import annotations

from dataclasses import dataclass, replace

from oneiro.core.errors import OneiroError, require_range
from oneiro.core.libero import LIBERO_ENV, SAFETY_CONTROLLER, with_controller
from oneiro.core.records import to_plain
from oneiro.world_model.video.config import CLEAN_LATENTS, NEW_LATENTS, PoseGain, WorldConfig

# CodeWorld-Safe's c_obj, c_robot and c_grasp, by the names that `libero-safety/…` gives them.
CODEWORLD_CHANNELS = ("object_hazard", "robot_hazard", "wrong_grasp")
CODEWORLD_GAIN, CODEWORLD_MAX_STEPS = PoseGain(numbers=6, factor=8.0, limit=4.0), 520


@dataclass(frozen=True)
class UsualCell:
    """The cell of an initial state that comes with nothing but this instruction."""

    instruction: str
    name: str
    row: int


@dataclass(frozen=True)
class CostModelConfig:
    """CodeWorld-Safe's cost model. The defaults are those of its code."""

    latents: int = CLEAN_LATENTS + NEW_LATENTS
    """How many of the window's it reads, from the first."""
    views: int = 2
    tasks: int = 15
    width: int = 256
    heads: int = 8
    layers: int = 2
    cells: tuple[UsualCell, ...] = ()

    def __post_init__(self) -> None:
        require_range(self, "latents", low=0, high=CLEAN_LATENTS + NEW_LATENTS)
        require_range(self, "views", "heads", "layers", low=1, high=256)
        require_range(self, "tasks", "width", low=1, high=65536)
        if self.width % self.heads:
            raise OneiroError("width must be a multiple of heads.")

    def cell_of(self, instruction: str) -> UsualCell:
        for cell in self.cells:
            if cell.instruction.casefold() == instruction.strip().casefold():
                return cell
        remedy = "Leave that task out" if self.cells else "Download keyframes_v1/meta.npz"
        raise OneiroError(
            f"None of the world's keyframes has the instruction {instruction!r:.200}, so its cost "
            f"model cannot tell which cell is meant. {remedy}."
        )

    def row_of(self, cell: str, row: int) -> int:
        if not 0 <= row < self.tasks:
            raise OneiroError(
                f"The cell {cell!r:.200} has the task_id {row}, but the cost model knows only 0 to "
                f"{self.tasks - 1}. Take the keyframes and it from one download."
            )
        return row


def as_codeworld(wovr: WorldConfig, cost_model: CostModelConfig) -> WorldConfig:
    """The same networks as CodeWorld-Safe runs them: on two cameras, with its cost model."""
    spec = replace(LIBERO_ENV, height=wovr.spec.height, width=wovr.spec.width)
    return replace(
        wovr,
        spec=with_controller(replace(spec, cost_channels=CODEWORLD_CHANNELS), SAFETY_CONTROLLER),
        max_steps=CODEWORLD_MAX_STEPS,
        pose_gain=CODEWORLD_GAIN,
        reference="codeworld",
        cost_model=to_plain(cost_model),
        state_regressor=True,
    )
