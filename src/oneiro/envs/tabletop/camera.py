"""A camera that casts rays through MuJoCo's geometry, and so needs no OpenGL or display."""

from __future__ import annotations

from itertools import product
from typing import NamedTuple

import mujoco
import numpy as np

from oneiro.envs.tabletop.rays import cast

SUPERSAMPLING = 2
SKY = (0.78, 0.83, 0.88)
LIGHT = np.array([-0.25, -0.45, 0.857])
AMBIENT = 0.52
NEAR, FAR = 1e-6, 10.0


class _View(NamedTuple):
    eye: np.ndarray  # [3]
    poses: np.ndarray  # [G, 12] of each object
    boxes: np.ndarray  # [G, 4] the rows and columns in which each may show
    picture: np.ndarray  # [H * W, 3]


class RayCamera:
    """For a camera that never turns, above an endless table: its empty picture is always the same.

    So only pixels are traced that an object covers or covered, and only if it has moved since the
    last picture. No pixel depends on what that picture was.
    """

    def __init__(self, model: mujoco.MjModel, name: str, height: int, width: int) -> None:
        self._model, self._id, self._shape = model, model.camera(name).id, (height, width, 3)
        # The last colour is for rays that hit nothing, whose geom id is -1.
        self._colours = np.vstack([model.geom_rgba[:, :3], SKY]) * 255
        self._pixel_angle = 2 * np.tan(np.radians(model.cam_fovy[self._id]) / 2) / height
        right, up = np.meshgrid(
            (np.arange(width * SUPERSAMPLING) + 0.5) / SUPERSAMPLING - width / 2,
            height / 2 - (np.arange(height * SUPERSAMPLING) + 0.5) / SUPERSAMPLING,
        )
        local = np.stack([right, up, np.full_like(up, -1 / self._pixel_angle)], axis=-1)
        rays = np.einsum("yxj,ij->yxi", _unit(local), model.cam_mat0[self._id].reshape(3, 3))
        cells = rays.reshape(height, SUPERSAMPLING, width, SUPERSAMPLING, 3)
        self._rays = cells.transpose(0, 2, 1, 3, 4).reshape(height * width, -1, 3)
        across, upward, backward = model.cam_mat0[self._id].reshape(3, 3).T
        self._to_picture = np.stack([-upward, across, -backward * self._pixel_angle], axis=1)

        table = model.geom("table").id
        self._objects = np.delete(np.arange(model.ngeom), table)
        downwards = self._rays[..., 2] < 0
        self._empty = self._shade(np.where(downwards, table, -1), np.array([0.0, 0.0, 1.0]))
        centres, halves = model.geom_aabb[self._objects].reshape(-1, 2, 1, 3).swapaxes(0, 1)
        self._corners = centres + halves * np.array(list(product((-1, 1), repeat=3)))  # [G, 8, 3]
        self._last = _View(*[np.full(3, np.nan)] * 4)

    def render(self, data: mujoco.MjData) -> np.ndarray:
        """[H, W, 3] uint8"""
        now, before = self._view(data), self._last
        if not np.array_equal(now.eye, before.eye):
            before = now._replace(picture=self._empty, poses=np.full_like(now.poses, np.nan))
        moved = (now.poses != before.poses).any(axis=1)
        stale = np.zeros(self._shape[:2], bool)
        for top, left, bottom, right in [*now.boxes[moved].tolist(), *before.boxes[moved].tolist()]:
            stale[top:bottom, left:right] = True
        picture, pixels = before.picture.copy(), np.flatnonzero(stale)
        if len(pixels):
            picture[pixels] = self.trace(data, pixels)
        self._last = now._replace(picture=picture)
        return picture.reshape(self._shape).copy()

    def trace(self, data: mujoco.MjData, pixels: np.ndarray) -> np.ndarray:
        """[N] positions in the flattened picture to their [N, 3] colours."""
        rays = self._rays.take(pixels, axis=0)  # [N, samples, 3]
        hits, _, normals = cast(
            self._model, data, data.cam_xpos[self._id], rays.reshape(-1, 3), FAR
        )
        return self._shade(hits.reshape(rays.shape[:2]), normals.reshape(rays.shape))

    def _view(self, data: mujoco.MjData) -> _View:
        eye = data.cam_xpos[self._id].copy()
        places, turns = data.geom_xpos[self._objects], data.geom_xmat[self._objects]
        corners = self._corners @ turns.reshape(-1, 3, 3).mT + (places - eye)[:, None]
        seen = corners @ self._to_picture  # [G, 8, 3] down, right and depth
        sides = np.array(self._shape[:2])
        spots = seen[..., :2] / np.maximum(seen[..., 2:], NEAR) + sides / 2
        boxes = np.concatenate([spots.min(axis=1), spots.max(axis=1) + 1], axis=1)
        boxes[seen[..., 2].min(axis=1) < NEAR] = 0, 0, *sides  # Behind the lens, anything may show.
        whole = np.minimum(np.maximum(boxes, 0), sides.max()).astype(int)
        return _View(eye, np.concatenate([places, turns], axis=1), whole, self._empty)

    def _shade(self, hits: np.ndarray, normals: np.ndarray) -> np.ndarray:
        """[N, samples] geom ids and their normals to [N, 3] pixels."""
        facing = np.einsum("...j,j->...", normals, LIGHT).clip(0)
        light = np.where(hits < 0, 1, AMBIENT + (1 - AMBIENT) * facing) / SUPERSAMPLING**2
        colours = np.einsum("ns,nsc->nc", light, self._colours.take(hits, axis=0))
        return np.rint(colours).astype(np.uint8)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True))
