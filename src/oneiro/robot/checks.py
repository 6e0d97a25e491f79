"""Whether a robot is the one that a policy was made for."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.data import layout
from oneiro.robot.session import Session

ASPECT_TOLERANCE = 0.03
MAKE_VARIANT = re.compile(r"(?<=so)10[01]|_follower")


def same_make(one: object, other: object) -> bool:
    """lerobot has called the same arm so101, so101_follower and so_follower."""
    return MAKE_VARIANT.sub("", str(one).casefold()) == MAKE_VARIANT.sub("", str(other).casefold())


def camera_faults(
    needed: Mapping[str, Sequence[int]], offered: Mapping[str, Sequence[int]], exact: bool = True
) -> list[str]:
    """Each maps a camera to its height and width. Unless `exact`, only their ratio counts."""
    faults = []
    for name, (height, width) in needed.items():
        if name not in offered:
            faults.append(f"it has no camera {name}, but {', '.join(offered) or 'none'}")
            continue
        rows, columns = offered[name]
        is_alike = abs(rows * width - columns * height) <= ASPECT_TOLERANCE * rows * width
        if (rows, columns) != (height, width) and (exact or not is_alike):
            faults.append(
                f"its camera {name} has width {columns} and height {rows}, not {width} and {height}"
            )
    return faults


def rate_faults(session: Session, fps: float) -> list[str]:
    needed = session.spec.fps
    return [] if fps == needed else [f"it runs at {fps:g} fps, and needs --fps={needed:g}"]


def require_robot(
    session: Session,
    robot_type: str,
    fps: float,
    cameras: Mapping[str, Sequence[int]],
    actions: Sequence[str],
    state: Sequence[str],
) -> None:
    spec, faults = session.spec, rate_faults(session, fps)
    if session.robot_type and not same_make(session.robot_type, robot_type):
        faults.append(f"it is a {robot_type}, not a {session.robot_type}")
    boxes = {name: spec.picture_of(name) for name in spec.cameras}
    pictures = {name: [side.stop - side.start for side in box] for name, box in boxes.items()}
    faults += camera_faults(session.camera_sizes or pictures, cameras, bool(session.camera_sizes))
    for what, needed, offered in (
        ("actions", spec.action.names, actions),
        ("state", spec.state, state),
    ):
        if needed and not _same_numbers(needed, offered):
            faults.append(f"it has the {what} {', '.join(offered)}, not {', '.join(needed)}")
    refuse_robot(faults)


def refuse_robot(faults: Sequence[str]) -> None:
    if faults:
        raise OneiroError(
            f"The robot is not the one that the demonstrations show: {'; '.join(faults)}. Give the "
            "flags that they were recorded with."
        )


def pose_warnings(session: Session, state: np.ndarray) -> list[str]:
    """Another calibration or unit shows as a pose far outside the demonstrations' range."""
    action, limits = session.spec.action, session.limits
    places = action.measured_by(session.spec.state)
    rows = zip(action.names, places, limits.low, limits.high, limits.lead, strict=True)
    return [
        f"{name} is at {state[place]:.4g}, and the demonstrations kept it from {low:.4g} to "
        f"{high:.4g}. Check the robot's calibration and units before you start it."
        for name, place, low, high, lead in rows
        if place is not None and not low - 2 * lead <= state[place] <= high + 2 * lead
    ]


def _same_numbers(needed: Sequence[str], offered: Sequence[str]) -> bool:
    if layout.is_made_up(needed):
        return len(needed) == len(offered)
    return list(map(str.casefold, needed)) == list(map(str.casefold, offered))
