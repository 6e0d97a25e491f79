"""A camera that casts rays through MuJoCo's geometry, and so needs no OpenGL or display."""

from __future__ import annotations

import mujoco
import numpy as np

SUPERSAMPLING = 2
SKY = (0.78, 0.83, 0.88)
LIGHT = np.array([-0.25, -0.45, 0.857])
AMBIENT = 0.52
FAR = 10.0


class RayCamera:
    def __init__(self, model: mujoco.MjModel, name: str, height: int, width: int) -> None:
        self._model, self._id = model, model.camera(name).id
        self._shape = (height, SUPERSAMPLING, width, SUPERSAMPLING, 3)
        # The last colour is for rays that hit nothing, whose geom id is -1.
        self._colours = (np.vstack([model.geom_rgba[:, :3], SKY]) * 255).astype(np.float32)

        rows, columns = height * SUPERSAMPLING, width * SUPERSAMPLING
        pitch = 2 * np.tan(np.radians(model.cam_fovy[self._id]) / 2) / rows
        right, up = np.meshgrid(
            (np.arange(columns) - (columns - 1) / 2) * pitch,
            ((rows - 1) / 2 - np.arange(rows)) * pitch,
        )
        local = np.stack([right, up, -np.ones_like(up)], axis=-1).reshape(-1, 3)
        # No camera in the scene ever turns, so its rays are fixed.
        rotation = model.cam_mat0[self._id].reshape(3, 3)
        self._rays = np.einsum("nj,ij->ni", local, rotation).ravel()
        self._hits = np.empty(len(local), np.int32)
        self._distances = np.empty(len(local))
        self._normals = np.zeros((len(local), 3))

    def render(self, data: mujoco.MjData) -> np.ndarray:
        """[H, W, 3] uint8"""
        mujoco.mj_multiRay(
            self._model, data, data.cam_xpos[self._id], self._rays, None, True, -1,
            self._hits, self._distances, self._normals.ravel(), len(self._hits), FAR,
        )  # fmt: skip
        facing = np.einsum("nj,j->n", self._normals, LIGHT).clip(0).astype(np.float32)
        shade = np.where(self._hits < 0, 1, AMBIENT + (1 - AMBIENT) * facing)
        samples = (self._colours.take(self._hits, axis=0) * shade[:, None]).reshape(self._shape)
        offsets = range(SUPERSAMPLING)
        total = sum(samples[:, dy, :, dx] for dy in offsets for dx in offsets)
        return np.rint(total / SUPERSAMPLING**2).astype(np.uint8)
