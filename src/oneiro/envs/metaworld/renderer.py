"""Drawing many copies of one MuJoCo model, with a single read-back for all of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np

from oneiro.envs.renderer import open_window

MAX_GEOMS = 1000
PICTURES_PER_READ = 64

View = tuple[Any, Any, str]
"""A model, its data and the name of a camera."""


class BatchRenderer:
    """A read-back waits for the GPU, and on a shared one for its turn. That outlasts the drawing.

    Each picture is drawn in the same corner and then copied to its own place in a tall buffer, so
    no pixel depends on the batch.
    """

    def __init__(self, model: Any, height: int, width: int) -> None:
        self._height, self._width = height, width
        self._window = open_window(height, width)
        self._window.make_current()
        model.vis.quality.shadowsize = 0  # No shadow is drawn, so its buffer is not needed.
        self._context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)
        mujoco.mjr_resizeOffscreen(width, height * PICTURES_PER_READ, self._context)
        self._scene, self._options = mujoco.MjvScene(model, MAX_GEOMS), mujoco.MjvOption()
        self._scene.flags[mujoco.mjtRndFlag.mjRND_SHADOW] = False
        self._scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = False
        self._camera = mujoco.MjvCamera()
        self._camera.type = mujoco.mjtCamera.mjCAMERA_FIXED

    def draw(self, views: Sequence[View]) -> np.ndarray:
        """[N, H, W, 3] uint8, top row first."""
        self._window.make_current()
        starts = range(0, len(views), PICTURES_PER_READ)
        return np.concatenate([self._draw(views[n : n + PICTURES_PER_READ]) for n in starts])

    def _draw(self, views: Sequence[View]) -> np.ndarray:
        from OpenGL import GL  # MuJoCo must first have chosen the platform.

        height, width, context = self._height, self._width, self._context
        for place, (model, data, camera) in enumerate(views):
            self._camera.fixedcamid = model.camera(camera).id
            mujoco.mjv_updateScene(
                model, data, self._options, None, self._camera, mujoco.mjtCatBit.mjCAT_ALL,
                self._scene,
            )  # fmt: skip
            mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, context)
            mujoco.mjr_render(mujoco.MjrRect(0, 0, width, height), self._scene, context)
            GL.glDisable(GL.GL_SCISSOR_TEST)
            GL.glBindFramebuffer(GL.GL_DRAW_FRAMEBUFFER, context.offFBO_r)
            GL.glBlitFramebuffer(
                0, 0, width, height, 0, place * height, width, (place + 1) * height,
                GL.GL_COLOR_BUFFER_BIT, GL.GL_NEAREST,
            )  # fmt: skip
        pictures = np.empty((len(views), height, width, 3), np.uint8)
        GL.glBindFramebuffer(GL.GL_READ_FRAMEBUFFER, context.offFBO_r)
        GL.glReadPixels(0, 0, width, height * len(views), GL.GL_RGB, GL.GL_UNSIGNED_BYTE, pictures)
        return pictures[:, ::-1]
