"""The versions that go with every score, as the simulator's own interpreter sees them."""

from __future__ import annotations

import json
import sys
from contextlib import suppress
from importlib import metadata

from oneiro.core.protocol import RENDERER


def installed_versions(*distributions: str) -> dict[str, str]:
    """Of those that are installed. One that came from git also gives its commit."""
    versions = {}
    for name in distributions:
        with suppress(metadata.PackageNotFoundError):
            package = metadata.distribution(name)
            origin = json.loads(package.read_text("direct_url.json") or "{}")
            commit = origin.get("vcs_info", {}).get("commit_id")
            versions[name] = f"{package.version}+{commit:.12}" if commit else package.version
    return versions


def renderer_in_use() -> dict[str, str]:
    """The maker of the OpenGL that this process has drawn with, if it has.

    Makers filter textures and edges differently, which has moved a policy's score by 17 points.
    """
    if "mujoco" in sys.modules:
        with suppress(Exception):  # PyOpenGL raises whatever a missing library leads it to.
            from OpenGL import GL

            return {RENDERER: GL.glGetString(GL.GL_VENDOR).decode().replace("/", " ").split()[0]}
    return {}


def default_renderer() -> dict[str, str]:
    """Likewise, of the one that MuJoCo would draw with. If that fails, so will the first frame."""
    with suppress(Exception):
        import mujoco

        window = mujoco.GLContext(1, 1)
        window.make_current()
        renderer = renderer_in_use()
        window.free()
        return renderer
    return {}
