"""RPent's policy methods: `predict`, as for pi0.5, and `vla.predict`, as for RLDX."""

from __future__ import annotations

import asyncio
import io
from typing import Any

import numpy as np
from PIL import Image

from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Scene
from oneiro.core.records import to_plain
from oneiro.core.spec import MAX_FRAME_SIDE
from oneiro.serving.policy.desk import Desk
from oneiro.serving.policy.served import Request
from oneiro.serving.rpc import Method
from oneiro.serving.sessions import Call
from oneiro.wire import rldx, tagged_json, values
from oneiro.wire.roles import camera_roles


class RpentTable:
    def __init__(self, desk: Desk) -> None:
        self._desk, self._spec = desk, desk.served.policy.spec
        self._parts = rldx.Parts(self._spec)

    def methods(self) -> dict[str, Method]:
        prefixed: dict[str, Method] = {
            "predict": self.predict_in_parts,
            "get_modality_config": self.get_modality_config,
            "reset_session": self.reset_session,
        }
        # Versions of RPent differ in the prefix.
        return {"predict": self.predict} | {
            f"{prefix}.{name}": method
            for prefix in ("vla", "env")
            for name, method in prefixed.items()
        }

    async def predict(
        self, call: Call, /, instruction: Any, images: Any, state: Any = None, mode: Any = "eval"
    ) -> dict[str, Any]:
        if values.text(mode, "mode") != "eval":
            raise OneiroError(f"'mode' is {mode!r:.40}, but this server only has 'eval'.")
        instruction, size = values.text(instruction, "instruction"), len(self._spec.state)
        state = values.numbers(state, "state", 1, size)[0] if size else None
        frames = await asyncio.to_thread(self._decoded, values.table(images, "images"))
        actions = (await self._desk.answer(call, Request(frames, state, instruction))).actions[None]
        return {"actions": actions.tolist(), "shape": actions.shape, "dtype": actions.dtype.name}

    async def predict_in_parts(
        self, call: Call, /, obs: Any, options: Any = None
    ) -> dict[str, Any]:
        obs, options = (
            values.table(obs, "obs"),
            values.table({} if options is None else options, "options"),
        )
        if "session_ids" in options:
            self._require_own(call, options["session_ids"])
        afresh = values.flag(_only(options.get("reset_memory", False)), "reset_memory")
        scene = (
            Scene(*values.scene_numbers(options["scene"], "scene")) if "scene" in options else None
        )
        instruction = values.text(_only(values.entry(obs, rldx.INSTRUCTION)), rldx.INSTRUCTION)
        pictures = [_latest(obs, rldx.video_key(camera)) for camera in self._spec.cameras]
        request = Request(
            self._desk.served.fitted(pictures), self._parts.join_state(obs), instruction
        )
        return self._parts.cut_actions(
            (await self._desk.answer(call, request, afresh, scene)).actions
        )

    async def get_modality_config(self, call: Call, /) -> dict[str, Any]:
        self._desk.sessions.require_known(call)
        ours = to_plain(self._desk.served.description)
        return {"video_delta_indices": [0], "hist_maxlen": 2, "oneiro": ours}

    async def reset_session(self, call: Call, /, session_id: Any = None) -> dict[str, Any]:
        if session_id is not None:
            self._require_own(call, session_id)
        await self._desk.forget(call)
        return {"ok": True}

    def _require_own(self, call: Call, named: Any) -> None:
        """A client from before sessions names a fixed id. That is tolerated, and never used."""
        if (
            call.session_id is not None
            or values.text(_only(named), "session_ids") in self._desk.sessions
        ):
            raise OneiroError(
                "A call cannot name session_ids: the server takes the session from the request's "
                "own session_id. Leave them out."
            )

    def _decoded(self, images: dict[str, Any]) -> np.ndarray:
        roles = {camera: role for role, camera in camera_roles(self._spec.cameras).items()}
        names = [roles.get(camera, camera) for camera in self._spec.cameras]
        return self._desk.served.fitted(
            [_png(values.entry(images, n), f"images.{n}") for n in names]
        )


def _only(value: Any) -> Any:
    """RLDX takes a batch, and RPent's is always of one."""
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _latest(obs: dict[str, Any], key: str) -> np.ndarray:
    video = values.entry(obs, key)
    if not (isinstance(video, np.ndarray) and video.ndim == 5 and len(video) == 1 and video.size):
        raise OneiroError(f"'{key}' must be an array with the shape [1, frames, height, width, 3].")
    return values.picture(video[0, -1], key)


def _png(image: Any, name: str) -> np.ndarray:
    content = tagged_json.from_base64(values.table(image, name).get("data"), f"'{name}'")
    try:
        with Image.open(io.BytesIO(content), formats=["PNG"]) as opened:
            if max(opened.size) <= MAX_FRAME_SIDE:  # Known before any pixel is unpacked.
                return np.asarray(opened.convert("RGB"))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        pass
    raise OneiroError(f"'{name}' must be a PNG with at most {MAX_FRAME_SIDE} pixels on a side.")
