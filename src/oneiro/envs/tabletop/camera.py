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
    """For a camera that never turns, above an endless table: its empty picture is always the same.

    So only the pixels that an object's bounding sphere may cover are traced.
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
        self._centres = _unit(self._rays.mean(axis=1)).T.astype(np.float32, order="C")  # [3, H * W]

        table = model.geom("table").id
        self._objects = np.delete(np.arange(model.ngeom), table)
        downwards = self._rays[..., 2] < 0
        self._empty = self._shade(np.where(downwards, table, -1), np.array([0.0, 0.0, 1.0]))

    def render(self, data: mujoco.MjData) -> np.ndarray:
        """[H, W, 3] uint8"""
        picture, pixels = self._empty.copy(), self.covered_pixels(data)
        rays = self._rays[pixels]  # [N, samples, 3]
        hits, normals = np.empty(rays.shape[:2], np.int32), np.zeros(rays.shape)
        mujoco.mj_multiRay(
            self._model, data, data.cam_xpos[self._id], rays.ravel(), None, True, -1,
            hits.ravel(), np.empty(hits.size), normals.ravel(), hits.size, FAR,
        )  # fmt: skip
        picture[pixels] = self._shade(hits, normals)
        return picture.reshape(self._shape)

    def covered_pixels(self, data: mujoco.MjData) -> np.ndarray:
        offsets = data.geom_xpos[self._objects] - data.cam_xpos[self._id]
        sines = self._model.geom_rbound[self._objects] / np.linalg.norm(offsets, axis=1)
        reach = np.where(sines < 1, np.arcsin(sines.clip(max=1)) + self._pixel_angle, np.pi)
        cosines = np.einsum("gi,ip->gp", _unit(offsets).astype(np.float32), self._centres)
        return np.flatnonzero((cosines >= np.cos(reach)[:, None].astype(np.float32)).any(axis=0))

    def _shade(self, hits: np.ndarray, normals: np.ndarray) -> np.ndarray:
        """[N, samples] geom ids and their normals to [N, 3] pixels."""
        facing = np.einsum("...j,j->...", normals, LIGHT).clip(0)
        light = np.where(hits < 0, 1, AMBIENT + (1 - AMBIENT) * facing) / SUPERSAMPLING**2
        colours = np.einsum("ns,nsc->nc", light, self._colours.take(hits, axis=0))
        return np.rint(colours).astype(np.uint8)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True))
