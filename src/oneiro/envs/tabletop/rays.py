"""Casting rays from one point, with the same result in any release of MuJoCo."""

from __future__ import annotations

import mujoco
import numpy as np

# In releases such as the 3.3 that Meta-World pins, `mj_multiRay` misses geoms and gives no normals.
FIRST_SOUND_RELEASE = (3, 17)
RELEASE = tuple(map(int, mujoco.__version__.split(".")[:2]))

Hits = tuple[np.ndarray, np.ndarray, np.ndarray]
"""For each of N rays: the geom that it hits or -1, after how many lengths, and the normal there."""


def cast(
    model: mujoco.MjModel, data: mujoco.MjData, origin: np.ndarray, rays: np.ndarray, far: float
) -> Hits:
    if RELEASE < FIRST_SOUND_RELEASE:
        return cast_in_numpy(model, data, origin, rays)
    geoms, lengths = np.empty(len(rays), np.int32), np.empty(len(rays))
    normals = np.zeros(rays.shape)
    mujoco.mj_multiRay(
        model, data, origin, rays.ravel(), None, True, -1,
        geoms, lengths, normals.ravel(), len(rays), far,
    )  # fmt: skip
    return geoms, lengths, normals


def cast_in_numpy(
    model: mujoco.MjModel, data: mujoco.MjData, origin: np.ndarray, rays: np.ndarray
) -> Hits:
    """For endless planes, boxes and cylinders, seen from outside."""
    geoms, lengths = np.full(len(rays), -1, np.int32), np.full(len(rays), np.inf)
    normals, squares = np.zeros(rays.shape), np.einsum("ni,ni->n", rays, rays)
    for geom in range(model.ngeom):
        offset, turn = origin - data.geom_xpos[geom], data.geom_xmat[geom].reshape(3, 3)
        radius = model.geom_rbound[geom] or np.inf
        near = np.flatnonzero(offset @ offset - (rays @ offset) ** 2 / squares <= radius**2)
        meet = _SHAPES[int(model.geom_type[geom])]
        with np.errstate(divide="ignore", invalid="ignore"):
            length, normal = meet(offset @ turn, rays[near] @ turn, model.geom_size[geom])
        first = (length >= 0) & (length < lengths[near])
        rows = near[first]
        geoms[rows], lengths[rows], normals[rows] = geom, length[first], normal[first] @ turn.T
    return geoms, np.where(geoms < 0, -1, lengths), normals


def _plane(start: np.ndarray, rays: np.ndarray, size: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Like the others, in the geom's own frame. A ray that misses has a length of NaN."""
    length = np.where(rays[:, 2] < 0, -start[2] / rays[:, 2], np.nan)
    return length, np.broadcast_to([0.0, 0.0, 1.0], rays.shape)


def _box(start: np.ndarray, rays: np.ndarray, size: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    entries, exits = _between_faces(start, rays, size)  # [N, 3] each
    length = np.where(entries.max(axis=1) <= exits.min(axis=1), entries.max(axis=1), np.nan)
    return length, -np.sign(rays) * np.eye(3)[entries.argmax(axis=1)]


def _cylinder(
    start: np.ndarray, rays: np.ndarray, size: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    radius, flat = size[0], rays[:, :2]
    square, along = np.einsum("ni,ni->n", flat, flat), flat @ start[:2]
    root = np.sqrt(along**2 - square * (start[:2] @ start[:2] - radius**2))
    into_wall, out_of_wall = (-along - root) / square, (-along + root) / square
    into_cap, out_of_cap = _between_faces(start[2], rays[:, 2], size[1])
    entry = np.maximum(into_wall, into_cap)
    on_wall = (start + rays * entry[:, None]) * [1, 1, 0] / radius
    normal = np.where((into_wall > into_cap)[:, None], on_wall, -np.sign(rays) * [0, 0, 1])
    return np.where(entry <= np.minimum(out_of_wall, out_of_cap), entry, np.nan), normal


def _between_faces(
    start: np.ndarray, rays: np.ndarray, half: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The lengths at which rays enter and leave the range from -half to half."""
    first, second = (-half - start) / rays, (half - start) / rays
    return np.minimum(first, second), np.maximum(first, second)


_SHAPES = {
    int(mujoco.mjtGeom.mjGEOM_PLANE): _plane,
    int(mujoco.mjtGeom.mjGEOM_BOX): _box,
    int(mujoco.mjtGeom.mjGEOM_CYLINDER): _cylinder,
}
