"""What a robot's observations and actions look like, and whether two parties agree on it.

One convention holds everywhere: action t takes frame t to frame t + 1, and frames are uint8 RGB
with a view axis, the way up that the policy expects.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from oneiro.core.errors import OneiroError, require_positive, require_range

MAX_FRAME_SIDE = 4096
FLOAT32_MAX = float(np.finfo(np.float32).max)
# The latest frames that a world model remembers, and so that an initial state must hold.
MEMORY_FRAMES = 4
CAMERA_PREFIX = "observation.images."
# It holds a world model's spec under the key `spec`.
WORLD_FILE = "world.json"
AUDIT_FILE = "audit.json"

Kind = Literal["delta", "absolute"]


@dataclass(frozen=True)
class ActionSpec:
    """Every tuple has one entry for each number in an action."""

    names: tuple[str, ...]
    kinds: tuple[Kind, ...]
    """A delta holds still at 0; an absolute target holds still when it is repeated."""
    rest: tuple[float, ...]
    """Holding still at an episode's start. It stands for the actions before the first frame."""
    low: tuple[float, ...]
    high: tuple[float, ...]
    """Networks see [low, high] as [-1, 1]. The built-in simulators clip actions to it."""
    assumed: bool = False
    """The source did not state its kinds, so they cannot show that it is another robot."""
    rests_at_pose: bool = False
    """Episodes begin in different poses, so `rest` is only the usual one. An absolute target rests
    at the state's number of the same name, or where there is none, at its own first value."""
    controller: str = ""
    """What carries the actions out, where alike robots differ in that. Empty if it is not known."""

    def __post_init__(self) -> None:
        sizes = {len(part) for part in (self.names, self.kinds, self.rest, self.low, self.high)}
        if len(sizes) != 1 or not self.names:
            raise OneiroError("action names, kinds, rest, low and high must be equally long.")
        if not all(abs(number) <= FLOAT32_MAX for number in (*self.rest, *self.low, *self.high)):
            raise OneiroError("each action's rest, low and high must be finite in float32.")
        if not all(low <= high for low, high in zip(self.low, self.high, strict=True)):
            raise OneiroError("each action's low must be at most its high.")

    @property
    def size(self) -> int:
        return len(self.names)

    @property
    def center(self) -> np.ndarray:
        return ((np.array(self.high) + self.low) / 2).astype(np.float32)

    @property
    def scale(self) -> np.ndarray:
        half_range = (np.array(self.high) - self.low) / 2
        return np.where(half_range > 1e-8, half_range, 1).astype(np.float32)

    @property
    def is_absolute(self) -> np.ndarray:
        return np.array([kind == "absolute" for kind in self.kinds])

    @property
    def is_gripper(self) -> np.ndarray:
        """Among an arm's own targets a gripper is known by its name, as in LeRobot."""
        named = np.array(["grip" in name.casefold() for name in self.names])
        return self.is_absolute & named if self.rests_at_pose else self.is_absolute

    def measured_by(self, state: Sequence[str]) -> list[int | None]:
        """For each absolute target, where the state has a number of the same name."""
        places = {name.casefold(): place for place, name in enumerate(state)}
        named = zip(self.names, self.is_absolute, strict=True)
        return [places.get(name.casefold()) if absolute else None for name, absolute in named]

    def holding(self, state: Sequence[str], values: np.ndarray) -> np.ndarray | None:
        """[D] the action that holds still at these [S] values. None if they show no arm's pose.

        Where no names match, only a state of the action's own size is taken for the pose.
        """
        places = self.measured_by(state) if self.rests_at_pose else [None] * self.size
        unnamed = np.array([place is None for place in places])
        if self.rests_at_pose and unnamed.all():
            pose = np.asarray(values, np.float32)
            fits = len(pose) == self.size and (abs(pose - self.center) <= 2 * self.scale).all()
            return np.where(self.is_absolute, pose, 0) if fits else None
        if (unnamed & self.is_absolute & ~self.is_gripper).any():
            return None
        pairs = zip(self.rest, places, strict=True)
        return np.array([rest if at is None else values[at] for rest, at in pairs], np.float32)

    def stated_as(self, kinds: Sequence[Kind]) -> ActionSpec:
        """With the kinds that a user gives: one for all numbers, or one for each."""
        if not kinds:
            return self
        each = tuple(kinds) * self.size if len(kinds) == 1 else tuple(kinds)
        if len(each) != self.size:
            raise OneiroError(
                f"{len(kinds)} kinds of action are given. Give one, or one for each of "
                f"{', '.join(self.names)}."
            )
        if not self.assumed:
            if each != self.kinds:
                raise OneiroError(
                    f"The actions are recorded as {' '.join(self.kinds)}, not {' '.join(each)}. "
                    "Leave their kinds out."
                )
            return self
        stated = replace(self, kinds=each, assumed=False, rests_at_pose="absolute" in each)
        return replace(stated, rest=tuple(np.where(stated.is_absolute, self.center, 0).tolist()))

    def clip(self, actions: np.ndarray) -> np.ndarray:
        return np.clip(actions, self.low, self.high).astype(np.float32)

    def covering(self, actions: np.ndarray) -> ActionSpec:
        """With a range that holds these [N, D] actions too."""
        beyond = self.clip(actions) != actions.astype(np.float32)
        low = np.minimum(self.low, np.where(beyond, actions, np.inf).min(axis=0))
        high = np.maximum(self.high, np.where(beyond, actions, -np.inf).max(axis=0))
        return replace(self, low=tuple(low.tolist()), high=tuple(high.tolist()))

    def nudged(self, actions: np.ndarray, change: np.ndarray) -> np.ndarray:
        """The change takes no action out of range, nor any further out."""
        low, high = np.minimum(actions, self.low), np.maximum(actions, self.high)
        return np.clip(actions + change, low, high).astype(np.float32)

    def pad(self, actions: np.ndarray, length: int) -> np.ndarray:
        """Extend [T, D] actions to [length, D] by holding still."""
        hold = np.where(self.is_absolute, actions[-1], 0)
        tail = np.tile(hold, (max(0, length - len(actions)), 1))
        return np.concatenate([actions, tail]).astype(np.float32)


@dataclass(frozen=True)
class Padded:
    """A camera of another shape than the frames. Its picture lies at their centre, on black."""

    camera: str
    height: int
    width: int

    def __post_init__(self) -> None:
        require_range(self, "height", "width", low=1, high=MAX_FRAME_SIDE)


@dataclass(frozen=True)
class Spec:
    """What an environment, a dataset or a world model offers, or what a policy needs."""

    cameras: tuple[str, ...]
    height: int
    width: int
    action: ActionSpec
    fps: float
    frame_stride: int = 1
    """Control steps from one frame to the next."""
    state: tuple[str, ...] = ()
    """Names of the robot's own state; empty for none."""
    cost_channels: tuple[str, ...] = ()
    robot_size: tuple[int, ...] = ()
    """The height and width of the robot's own frames, where these are scaled from them."""
    padded: tuple[Padded, ...] = ()
    """In pixels of the robot's frames."""

    def __post_init__(self) -> None:
        require_range(self, "height", "width", low=1, high=MAX_FRAME_SIDE)
        require_positive(self, "fps", "frame_stride")
        require_size(self.robot_size, "robot_size")

    @property
    def robot(self) -> Spec:
        """The robot itself, as a policy meets it: every step, and frames of their own size."""
        height, width = self.robot_size or (self.height, self.width)
        return replace(self, height=height, width=width, robot_size=(), frame_stride=1)

    @property
    def adapts_episodes(self) -> bool:
        """Whether a world model with it takes recordings other than just as they are."""
        return self != self.robot or self.action.rests_at_pose

    @property
    def frame_rate(self) -> float:
        """`fps` counts control steps, and this the frames."""
        return self.fps / self.frame_stride

    def scaled_to(self, height: int, width: int) -> Spec:
        own = self.robot_size or (self.height, self.width)
        robot_size = () if own == (height, width) else own
        return replace(self, height=height, width=width, robot_size=robot_size)

    def picture_of(self, camera: str) -> tuple[slice, slice]:
        """The rows and columns of a frame that hold this camera's picture."""
        return picture_box(self.padded, camera, self.robot_size, (self.height, self.width))

    @property
    def pixels(self) -> int:
        """In one moment's frames, over all cameras."""
        return len(self.cameras) * self.height * self.width

    def views(self, cameras: Sequence[str]) -> list[int]:
        """Where each of `cameras` lies on the view axis."""
        return [self.cameras.index(name) for name in cameras]

    def with_cameras(self, wanted: Sequence[str], owner: object) -> Spec:
        """Keep the named cameras, in that order. No names keeps them all."""
        known = {name.casefold(): name for name in self.cameras}
        chosen = []
        for name in wanted:
            key = name.casefold().removeprefix(CAMERA_PREFIX)
            if key not in known:
                raise OneiroError(
                    f"{owner} has no camera '{name}'. Choose from: {', '.join(self.cameras)}."
                )
            chosen.append(known[key])
        return replace(self, cameras=tuple(dict.fromkeys(chosen)) or self.cameras)


def require_size(size: Sequence[int], name: str) -> None:
    if size and (len(size) != 2 or not all(1 <= side <= MAX_FRAME_SIDE for side in size)):
        raise OneiroError(f"{name} needs a height and a width, each from 1 to {MAX_FRAME_SIDE}.")


def picture_box(
    padded: Sequence[Padded], camera: str, whole: Sequence[int], size: Sequence[int]
) -> tuple[slice, slice]:
    """Where the picture lies, once frames of the `whole` size are scaled to `size`."""
    whole = whole or size
    own = next(((one.height, one.width) for one in padded if one.camera == camera), whole)
    sides = [
        max(1, round(part * side / of)) for part, side, of in zip(own, size, whole, strict=True)
    ]
    top, left = ((side - part) // 2 for side, part in zip(size, sides, strict=True))
    return slice(top, top + sides[0]), slice(left, left + sides[1])


def require_compatible(needs: Spec, needer: object, offers: Spec, offerer: object) -> None:
    """Name everything that `needer` needs and `offerer` lacks."""
    problems = []
    if missing := [name for name in needs.cameras if name not in offers.cameras]:
        problems.append(
            f"it needs the camera {', '.join(missing)}, and is offered only "
            f"{', '.join(offers.cameras)} (choose with --cameras when fitting, or --vla.cameras)"
        )
    if needs.cameras and (needs.height, needs.width) != (offers.height, offers.width):
        problems.append(
            f"it needs {needs.height}x{needs.width} frames, and is offered "
            f"{offers.height}x{offers.width}"
        )
    elif other := [n for n in needs.cameras if needs.picture_of(n) != offers.picture_of(n)]:
        problems.append(f"its pictures from the camera {', '.join(other)} have another shape")
    if needs.state and len(needs.state) != len(offers.state):
        problems.append(
            f"it needs a robot state of {len(needs.state)} numbers, and is offered "
            f"{len(offers.state) or 'none'} (a world model offers it only after "
            "`fit world --state`; else fit the policy without --state, or pass --vla.prompt plain "
            "if it was trained so)"
        )
    if needs.action.size != offers.action.size:
        problems.append(
            f"its actions have {needs.action.size} numbers, not {offers.action.size} "
            "(check --vla.statistics)"
        )
    elif needs.action.kinds != offers.action.kinds and not (
        needs.action.assumed or offers.action.assumed
    ):
        problems.append(f"its actions are {needs.action.kinds}, not {offers.action.kinds}")
    needed, offered = needs.action.controller, offers.action.controller
    if needed and offered and needed != offered:
        problems.append(f"its actions are for the controller of {needed}, not that of {offered}")
    if needs.frame_stride != offers.frame_stride:
        problems.append(
            f"it runs at {needs.fps:g} fps with stride {needs.frame_stride}, not "
            f"{offers.fps:g} fps with stride {offers.frame_stride}"
        )
    elif needs.fps != offers.fps:
        problems.append(f"it runs at {needs.fps:g} fps, not {offers.fps:g} fps")
    if problems:
        raise OneiroError(
            f"{needer} does not fit {offerer}: {'; '.join(problems)}. "
            "Both must come from the same robot and cameras."
        )
