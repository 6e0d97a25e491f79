"""What the simulators' answers about cameras have in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from oneiro.core.errors import OneiroError

MAX_QUERY_SIDE = 2048
# RPent asks every simulator for LIBERO's cameras, which stand for its first and its second.
LIBERO_CAMERAS = ("agentview", "robot0_eye_in_hand")


def require_size(height: object, width: object, most: int = MAX_QUERY_SIDE) -> None:
    if not all(type(side) is int and 1 <= side <= most for side in (height, width)):
        raise OneiroError(
            f"A picture's height and width must be whole numbers from 1 to {most}, "
            f"not {height!r:.20} and {width!r:.20}."
        )


def require_camera(name: object, cameras: Sequence[str]) -> str:
    if name not in cameras:
        raise OneiroError(f"There is no camera {name!r:.60}. Choose from: {', '.join(cameras)}.")
    return str(name)


def own_camera(name: object, cameras: Sequence[str]) -> str:
    """One of `cameras`, by its own name or by LIBERO's."""
    names = dict(zip(LIBERO_CAMERAS, cameras, strict=False)) | {own: own for own in cameras}
    return names[require_camera(name, list(names))]


def depth_range(model: Any) -> tuple[float, float]:
    """The metres that 0 and 1 stand for in OpenGL's depth."""
    extent = model.stat.extent
    return float(model.vis.map.znear * extent), float(model.vis.map.zfar * extent)


def camera_meta(model: Any, data: Any, name: str, height: int, width: int) -> dict[str, Any]:
    """A MuJoCo camera, for its upright picture: x runs right, y down and z ahead."""
    require_size(height, width)
    camera = model.camera(name).id
    focus = height / 2 / np.tan(np.radians(model.cam_fovy[camera]) / 2)
    pose = np.eye(4)
    # MuJoCo's cameras look along -z, with y up.
    pose[:3, :3] = data.cam_xmat[camera].reshape(3, 3) * [1, -1, -1]
    pose[:3, 3] = data.cam_xpos[camera]
    near, far = depth_range(model)
    return {
        "camera_name": name,
        "height": height,
        "width": width,
        "intrinsic_K": np.array([[focus, 0, width / 2], [0, focus, height / 2], [0, 0, 1]]),
        "extrinsic_cam2world": pose,
        "depth_near": near,
        "depth_far": far,
    }
