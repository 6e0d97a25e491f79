"""A policy behind RPent's `vla.predict`, such as RLDX. Each episode has a session of its own."""

from __future__ import annotations

import secrets
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Scene
from oneiro.core.spec import Spec
from oneiro.policies.remote.link import EARLIER, SECONDS_TO_ANSWER, PolicyInput, read_description
from oneiro.wire import rldx, values
from oneiro.wire.calls import Caller, RefusalError

# Versions of RPent differ in the prefix of these methods.
PREFIXES = ("vla", "env")
MAX_HISTORY_STEPS, MAX_HISTORY_FRAMES = 256, 32
SECONDS_TO_DESCRIBE = 120.0


class RpentLink:
    usual_chunk = 8

    def __init__(self, url: str) -> None:
        self.url = url
        with closing(Caller(url, in_binary=False, timeout_s=SECONDS_TO_DESCRIBE)) as caller:
            caller.call("healthz")
            try:
                caller.open_session()
            except RefusalError:  # A server without sessions takes an id among the options.
                caller.session = None
            self.has_sessions = caller.session is not None
            try:
                self.prefix, config = _modality_config(caller)
            finally:
                if self.has_sessions:
                    caller.call_aside("session.close")
        self.history: Sequence[int] = _history(config, url)
        ours = config.get("oneiro")
        self.description = None if ours is None else read_description(ours, url)

    def usual_cameras(self, offered: Spec) -> Sequence[str]:
        return offered.cameras

    def begin(self, spec: Spec, scene: Scene) -> _Session:
        return _Session(self, spec, scene)


class _Session:
    def __init__(self, link: RpentLink, spec: Spec, scene: Scene) -> None:
        self._link, self._spec, self._parts = link, spec, rldx.Parts(spec)
        ours = link.description is not None
        self._caller = Caller(link.url, in_binary=ours, timeout_s=SECONDS_TO_ANSWER)
        self._options: dict[str, Any] = {"reset_memory": [True]}
        if ours:
            self._options["scene"] = scene
        if link.has_sessions or ours:
            self._caller.open_session()
        else:
            self._options["session_ids"] = [f"oneiro_{secrets.token_hex(8)}"]

    def ask(self, inputs: PolicyInput) -> np.ndarray:
        observation = self._observation(inputs)
        reply = self._caller.call(f"{self._link.prefix}.predict", observation, self._options)
        self._options["reset_memory"] = [False]
        return self._parts.join_actions(values.table(reply, "the reply"))

    def _observation(self, inputs: PolicyInput) -> dict[str, Any]:
        observation: dict[str, Any] = {
            rldx.video_key(camera): inputs.frames[None, :, view]  # [1, T, H, W, 3]
            for view, camera in enumerate(self._spec.cameras)
        }
        observation[rldx.INSTRUCTION] = [inputs.instruction]
        if inputs.state is not None:
            observation |= self._parts.cut_state(inputs.state)
        if inputs.earlier is not None:
            observation[EARLIER] = [self._observation(moment) for moment in inputs.earlier]
        return observation

    def close(self) -> None:
        self._caller.close()
        if self._caller.session:
            self._caller.call_aside("session.close")
        else:
            method = f"{self._link.prefix}.reset_session"
            self._caller.call_aside(method, *self._options["session_ids"])


def _modality_config(caller: Caller) -> tuple[str, dict[str, Any]]:
    refusals = []
    for prefix in PREFIXES:
        try:
            return prefix, values.table(caller.call(f"{prefix}.get_modality_config"), "the reply")
        except RefusalError as refusal:
            refusals.append(refusal)
    raise OneiroError(
        f"{refusals[0]!s:.300} A policy's http:// URL is that of `serve policy`, or of RPent's "
        "RLDX server. For openpi's server write ws://."
    )


def _history(config: dict[str, Any], url: str) -> list[int]:
    steps = config.get("video_delta_indices")
    if not (
        isinstance(steps, list)
        and 0 < len(steps) <= MAX_HISTORY_FRAMES
        and all(type(step) is int and -MAX_HISTORY_STEPS <= step <= 0 for step in steps)
    ):
        raise OneiroError(
            f"{url} asks for the frames {steps!r:.80}, but video_delta_indices must be 1 to "
            f"{MAX_HISTORY_FRAMES} steps from -{MAX_HISTORY_STEPS} to 0."
        )
    return steps
