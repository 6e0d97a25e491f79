"""`tabletop`'s answers to what RPent asks of LIBERO. Pictures are bottom row first, as there."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from oneiro.envs.cameras import LIBERO_CAMERAS, camera_meta, own_camera, require_size
from oneiro.envs.tabletop.camera import RayCamera
from oneiro.envs.tabletop.physics import Physics
from oneiro.envs.tabletop.rays import cast
from oneiro.envs.tabletop.spec import SPEC

# Rays are cast on the CPU, four to a pixel.
MAX_SIDE = 1024
POINTING_DOWN = (1.0, 0.0, 0.0, 0.0)  # x, y, z, w


def queries(physics: Physics) -> dict[str, Callable[..., Any]]:
    answers: tuple[Callable[..., Any], ...] = (raw_obs, render_camera, get_camera_meta)
    return {answer.__name__: partial(answer, physics) for answer in answers}


def raw_obs(physics: Physics) -> dict[str, Any]:
    observation = {
        "robot0_eef_pos": physics.gripper.copy(),
        "robot0_eef_quat": np.array(POINTING_DOWN),
        "robot0_gripper_qpos": np.array([1, -1]) * physics.opening / 2,
        "cube_pos": physics.cube.copy(),
        "pad_pos": np.array([*physics.pad, 0]),
    }
    for name in LIBERO_CAMERAS:
        image, depth = render_camera(physics, name, SPEC.height, SPEC.width, depth=True)
        observation |= {f"{name}_image": image, f"{name}_depth": depth[..., None]}
    return observation


def render_camera(
    physics: Physics, camera_name: str, height: int, width: int, depth: bool = False
) -> Any:
    require_size(height, width, MAX_SIDE)
    name = own_camera(camera_name, SPEC.cameras)
    image = RayCamera(physics.model, name, height, width).render(physics.data)[::-1]
    return [image, _depth(physics, name, height, width)[::-1]] if depth else image


def get_camera_meta(physics: Physics, camera_name: str, height: int, width: int) -> dict[str, Any]:
    name = own_camera(camera_name, SPEC.cameras)
    meta = camera_meta(physics.model, physics.data, name, height, width)
    return meta | {"camera_name": camera_name}


def _depth(physics: Physics, name: str, height: int, width: int) -> np.ndarray:
    """[H, W] from 0 at the near plane to 1 at the far one, on OpenGL's scale."""
    meta = camera_meta(physics.model, physics.data, name, height, width)
    pose, near, far = meta["extrinsic_cam2world"], meta["depth_near"], meta["depth_far"]
    columns, rows = np.meshgrid(np.arange(width) + 0.5, np.arange(height) + 0.5)
    pixels = np.stack([columns, rows, np.ones_like(rows)], axis=-1).reshape(-1, 3)
    rays = pixels @ np.linalg.inv(meta["intrinsic_K"]).T @ pose[:3, :3].T  # Each is 1 m deep.
    hits, metres, _ = cast(physics.model, physics.data, pose[:3, 3].copy(), rays, far)
    metres = np.where(hits < 0, far, metres).clip(near, far)
    return ((1 - near / metres) / (1 - near / far)).reshape(height, width).astype(np.float32)
