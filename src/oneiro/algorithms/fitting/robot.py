"""How a world model takes a robot's time, pictures and actions."""

from __future__ import annotations

from dataclasses import dataclass, replace

from oneiro.core.errors import OneiroError, require_range
from oneiro.core.spec import Kind, Spec, require_size
from oneiro.world_model.video.config import FRAMES_PER_LATENT

MAX_STRIDE, MAX_CHUNK = 64, 1024


@dataclass(frozen=True)
class RobotSettings:
    """The world model keeps these, and later commands follow them.

    If no stride, size or chunk is given, `fit world` takes those that `inspect` proposes, unless
    it has --init or episodes from `collect`.
    """

    stride: int | None = None
    """The world model sees one frame in this many, and the mean of the actions between two. The
    policy still acts at the robot's rate. By default 1."""
    size: tuple[int, ...] = ()
    """The height and width to which whole frames are scaled, with no crop. The policy gets them
    scaled back. By default the robot's own."""
    actions: tuple[Kind, ...] = ()
    """What the actions are, where the datasets do not say: one kind, or one for each number. By
    default they are recognised from the data."""
    chunk: int | None = None
    """Actions that the robot runs from one call of its policy: LeRobot's n_action_steps. A world
    model runs whole multiples of 4 x stride. By default at most 8 x stride."""

    def __post_init__(self) -> None:
        require_range(self, "stride", low=1, high=MAX_STRIDE)
        require_range(self, "chunk", low=1, high=MAX_CHUNK)
        require_size(self.size, "--robot.size")
        require_whole_block(self.chunk, self.stride or 1)

    def applied_to(self, spec: Spec) -> Spec:
        """What is not given stays as `spec` has it."""
        return replace(
            spec.scaled_to(*self.size) if self.size else spec,
            frame_stride=self.stride or spec.frame_stride,
            action=spec.action.stated_as(self.actions),
        )


def require_whole_block(chunk: int | None, stride: int) -> None:
    if chunk and chunk < FRAMES_PER_LATENT * stride:
        raise OneiroError(
            f"--robot.chunk is {chunk}, but a world runs at least {FRAMES_PER_LATENT} frames from "
            f"a call: {FRAMES_PER_LATENT * stride} actions. Raise it, or lower --robot.stride."
        )
