"""Drawing a robosuite scene with OpenGL, pixel for pixel as robosuite does, but only on demand."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import mujoco
import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.envs.cameras import camera_meta, require_camera, require_size

MAX_GEOMS = 10_000
COLLISION_SHAPES, VISIBLE_SHAPES = 0, 1


class Renderer:
    """Pictures come bottom row first.

    robosuite's own renderer dies with every reset, and building it again is nine tenths of that
    reset on a CPU. This one lasts for as long as the meshes and textures stay the same.
    """

    def __init__(self) -> None:
        self._options = mujoco.MjvOption()
        self._options.geomgroup[[COLLISION_SHAPES, VISIBLE_SHAPES]] = 0, 1
        self._scenery: Hashable = None
        self._window: Any = None
        self._uploaded: Any = None

    def attach(self, sim: Any, scenery: Hashable = None) -> None:
        """After a reset. Equal `scenery`, unless None, promises the same meshes and textures."""
        self.model, self.data = sim.model._model, sim.data._data
        self._moments: dict[str | None, Any] = {}
        if self._uploaded and (scenery is None or scenery != self._scenery):
            self._window.make_current()
            self._uploaded.free()
            self._uploaded = None
        self._scenery = scenery

    def capture(self, camera: str) -> None:
        """Keep this moment for `captured`. That takes microseconds, and no OpenGL."""
        self._arrange(camera, slot=camera)

    def captured(self, camera: str, height: int, width: int, depth: bool = False) -> list[Any]:
        """The picture of the kept moment, and its depth from 0 to 1 or None."""
        return self._draw(self._moments[camera], height, width, depth)

    def present(self, camera: str, height: int, width: int, depth: bool = False) -> list[Any]:
        """The picture as things stand, and its depth from 0 to 1 or None."""
        require_size(height, width)
        self._arrange(self._known(camera), slot=None)
        return self._draw(self._moments[None], height, width, depth)

    def camera_meta(self, camera_name: str, height: int, width: int) -> dict[str, Any]:
        return camera_meta(self.model, self.data, self._known(camera_name), height, width)

    def _known(self, camera: str) -> str:
        return require_camera(camera, [self.model.camera(n).name for n in range(self.model.ncam)])

    def _arrange(self, camera: str, slot: str | None) -> None:
        if slot not in self._moments:
            self._moments[slot] = mujoco.MjvScene(self.model, MAX_GEOMS)
        view = mujoco.MjvCamera()
        view.type, view.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, self.model.camera(camera).id
        everything, scene = mujoco.mjtCatBit.mjCAT_ALL, self._moments[slot]
        mujoco.mjv_updateScene(self.model, self.data, self._options, None, view, everything, scene)

    def _draw(self, scene: Any, height: int, width: int, depth: bool) -> list[Any]:
        self._prepare(height, width)
        viewport = mujoco.MjrRect(0, 0, width, height)
        picture = np.empty((height, width, 3), np.uint8)
        depths = np.empty((height, width), np.float32) if depth else None
        mujoco.mjr_render(viewport, scene, self._uploaded)
        mujoco.mjr_readPixels(picture, depths, viewport, self._uploaded)
        return [picture, depths]

    def _prepare(self, height: int, width: int) -> None:
        if self._window is None:
            self._window = open_window(height, width)
        # Were another context current, OpenGL would draw a wrong picture and report nothing.
        self._window.make_current()
        if self._uploaded is None:
            self._uploaded = mujoco.MjrContext(self.model, mujoco.mjtFontScale.mjFONTSCALE_150)
        if (self._uploaded.offHeight, self._uploaded.offWidth) != (height, width):
            mujoco.mjr_resizeOffscreen(width, height, self._uploaded)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._uploaded)


def open_window(height: int, width: int) -> Any:
    try:
        return mujoco.GLContext(width, height)
    except Exception as error:  # Each of MuJoCo's three ways to OpenGL raises its own kinds.
        raise OneiroError(
            f"OpenGL could not be started ({error!s:.200}). Install your GPU's EGL driver, or "
            "Mesa's (apt-get install libegl1 libegl-mesa0 libgl1 libgl1-mesa-dri)."
        ) from None
