"""RPent's policy methods: `vla.predict`, as for RLDX or pi0.5, and pi0.5's earlier `predict`."""

from __future__ import annotations

import asyncio
import io
from typing import Any

import numpy as np
from PIL import Image

from oneiro.core.errors import OneiroError
from oneiro.core.records import to_plain
from oneiro.core.spec import MAX_FRAME_SIDE
from oneiro.serving.policy.served import Request
from oneiro.serving.policy.service import PolicyService
from oneiro.serving.rpc import Method
from oneiro.serving.sessions import Call
from oneiro.wire import rldx, tagged_json, values
from oneiro.wire.roles import camera_roles

# Where RLinf's observations, which RPent passes on to pi0.5, hold each role's picture.
RLINF_IMAGES = {"main": "main_images", "wrist": "wrist_images", "extra": "extra_view_images"}


class RpentTable:
    def __init__(self, service: PolicyService) -> None:
        self._service, self._served = service, service.served
        self._spec = service.served.policy.spec
        self._parts = rldx.Parts(self._spec)
        roles = {camera: role for role, camera in camera_roles(self._spec.cameras).items()}
        self._roles = [roles.get(camera, camera) for camera in self._spec.cameras]

    def methods(self) -> dict[str, Method]:
        prefixed: dict[str, Method] = {
            "predict": self.predict_from_observation,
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
        _require_eval(mode)
        if self._served.description.history > 1:
            raise OneiroError("This policy reads earlier steps, which only `vla.predict` can send.")
        instruction, size = values.text(instruction, "instruction"), len(self._spec.state)
        state = values.numbers(state, "state", 1, size)[0] if size else None
        frames = await asyncio.to_thread(self._decoded, values.table(images, "images"))
        answer = await self._service.answer(call, Request(frames, state, instruction))
        actions = answer.actions[None]
        return {"actions": actions.tolist(), "shape": actions.shape, "dtype": actions.dtype.name}

    async def predict_from_observation(
        self, call: Call, /, obs: Any, options: Any = None
    ) -> np.ndarray | dict[str, Any]:
        """RPent calls both of its policies by this name. Their observations tell them apart."""
        obs = values.table(obs, "obs")
        options = values.table({} if options is None else options, "options")
        if RLINF_IMAGES["main"] in obs:
            return await self._predict_as_pi05(call, obs, options)
        return await self._predict_as_rldx(call, obs, options)

    async def _predict_as_pi05(
        self, call: Call, obs: dict[str, Any], options: dict[str, Any]
    ) -> np.ndarray:
        """[1, K, D]"""
        _require_eval(options.get("mode", "eval"))
        request = self._served.read(obs, self._pi05_moment)
        return (await self._service.answer(call, request)).actions[None]

    def _pi05_moment(self, obs: dict[str, Any]) -> Request:
        instruction = _only(values.entry(obs, "task_descriptions"))
        pictures = [_single(obs, RLINF_IMAGES.get(role, role)) for role in self._roles]
        frames, size = self._served.fitted(pictures), len(self._spec.state)
        state = values.numbers(values.entry(obs, "states"), "states", 1, size)[0] if size else None
        return Request(frames, state, values.text(instruction, "task_descriptions"))

    async def _predict_as_rldx(
        self, call: Call, obs: dict[str, Any], options: dict[str, Any]
    ) -> dict[str, Any]:
        if "session_ids" in options:
            self._require_own(call, options["session_ids"])
        afresh = values.flag(_only(options.get("reset_memory", False)), "reset_memory")
        scene = values.scene_numbers(options["scene"], "scene") if "scene" in options else None
        request = self._served.read(obs, self._rldx_moment)
        answer = await self._service.answer(call, request, afresh, scene)
        return self._parts.cut_actions(answer.actions)

    def _rldx_moment(self, obs: dict[str, Any]) -> Request:
        instruction = values.text(_only(values.entry(obs, rldx.INSTRUCTION)), rldx.INSTRUCTION)
        pictures = [_latest(obs, rldx.video_key(camera)) for camera in self._spec.cameras]
        return Request(self._served.fitted(pictures), self._parts.join_state(obs), instruction)

    async def get_modality_config(self, call: Call, /) -> dict[str, Any]:
        self._service.sessions.require_known(call)
        ours = to_plain(self._served.description)
        return {"video_delta_indices": [0], "hist_maxlen": 2, "oneiro": ours}

    async def reset_session(self, call: Call, /, session_id: Any = None) -> dict[str, Any]:
        if session_id is not None:
            self._require_own(call, session_id)
        await self._service.forget(call)
        return {"ok": True}

    def _require_own(self, call: Call, named: Any) -> None:
        """A client from before sessions names a fixed id. That is tolerated, and never used."""
        if (
            call.session_id is not None
            or values.text(_only(named), "session_ids") in self._service.sessions
        ):
            raise OneiroError(
                "A call cannot name session_ids: the server takes the session from the request's "
                "own session_id. Leave them out."
            )

    def _decoded(self, images: dict[str, Any]) -> np.ndarray:
        pictures = [_png(values.entry(images, role), f"images.{role}") for role in self._roles]
        return self._served.fitted(pictures)


def _require_eval(mode: Any) -> None:
    if values.text(mode, "mode") != "eval":
        raise OneiroError(f"'mode' is {mode!r:.40}, but this server only has 'eval'.")


def _only(value: Any) -> Any:
    """Its policies take a batch, and RPent's is always of one."""
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _single(obs: dict[str, Any], key: str) -> np.ndarray:
    batch = values.entry(obs, key)
    if not (isinstance(batch, np.ndarray) and batch.ndim == 4 and len(batch) == 1):
        raise OneiroError(f"'{key}' must be an array with the shape [1, height, width, 3].")
    return values.picture(batch[0], key)


def _latest(obs: dict[str, Any], key: str) -> np.ndarray:
    video = values.entry(obs, key)
    if not (isinstance(video, np.ndarray) and video.ndim == 5 and len(video) == 1 and video.size):
        raise OneiroError(f"'{key}' must be an array with the shape [1, frames, height, width, 3].")
    return values.picture(video[0, -1], key)


def _png(image: Any, name: str) -> np.ndarray:
    if not isinstance(image, dict):
        raise OneiroError(f"""'{name}' must be {{"format": "png", "data": BASE64}}.""")
    content = tagged_json.from_base64(image.get("data"), f"'{name}'")
    try:
        with Image.open(io.BytesIO(content), formats=["PNG"]) as opened:
            if max(opened.size) <= MAX_FRAME_SIDE:  # Known before any pixel is unpacked.
                return np.asarray(opened.convert("RGB"))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        pass
    raise OneiroError(f"'{name}' must be a PNG with at most {MAX_FRAME_SIDE} pixels on a side.")
