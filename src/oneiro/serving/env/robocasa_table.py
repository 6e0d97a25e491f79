"""RPent's methods for RoboCasa. Its observations hold no pictures: those are asked for apart."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from oneiro.core.interfaces import Scene
from oneiro.envs.kind import EnvKind
from oneiro.serving.env.rpent import camera_request, require_one_task
from oneiro.serving.env.session import EnvSession
from oneiro.serving.settings import EnvServerSettings
from oneiro.wire import values

# A step renders nothing for the client, so frames for its record are an extra cost.
STEPS_PER_RECORDED_FRAME = 10
PLAIN_QUERIES = (
    "check_success",
    "get_ep_meta",
    "grasp_contact",
    "get_success_criteria_text",
    "get_task_progress",
)


class RoboCasaTable:
    def __init__(self, kind: EnvKind, settings: EnvServerSettings) -> None:
        self._kind, self._settings = kind, settings

    def methods(self) -> dict[str, Callable[..., Any]]:
        return {
            "env.get_env_meta": self.get_env_meta,
            "env.reset": self.reset,
            "env.step": self.step,
            "env.get_terminated": lambda session, /: session.episode.succeeded,
            "env.get_task_language": lambda session, /: session.episode.instruction,
            "env.render_camera": self.render_camera,
            "env.render_raw": self.render_raw,
            "env.get_camera_meta": self._about_camera("get_camera_meta"),
            "env.get_camera_transform": self._about_camera("get_camera_transform"),
            "env.get_action_dim": lambda session, /: self._kind.spec.action.size,
            "env.reassemble_env_action": self.reassemble_env_action,
            "env.close": lambda session, /: session.close(),
            **{f"env.{name}": _asking(name) for name in PLAIN_QUERIES},
        }

    def get_env_meta(self, session: EnvSession, /) -> dict[str, Any]:
        """RPent's client refuses a server that adds any key."""
        require_one_task(self._kind)
        return {
            self._settings.task_key: self._kind.meta["task_name"],
            "split": self._kind.meta["split"],
            "seed": self._settings.seed,
            "camera_h": self._kind.spec.height,
            "camera_w": self._kind.spec.width,
        }

    def reset(self, session: EnvSession, /) -> Any:
        require_one_task(self._kind)
        scene = Scene(self._settings.seed, session.resets)
        cameras = self._kind.spec.cameras if session.recording else ()
        # RPent's agent lets go and backs away after a success, and does not count its steps.
        session.reset(self._kind, scene, cameras, self._kind.horizon(scene), endless=True)
        return session.query("raw_obs")

    def step(self, session: EnvSession, /, action: Any) -> list[Any]:
        actions = values.numbers(action, "action", self._kind.spec.action.size)[None]
        episode = session.episode
        filmed = (episode.steps + 1) % STEPS_PER_RECORDED_FRAME == 0
        session.run("step", actions, episode.cameras if filmed else ())
        reward, done, info = session.query("last_step")
        return [session.query("raw_obs"), reward, done or episode.steps >= episode.limit, info]

    def render_camera(
        self, session: EnvSession, /, camera_name: Any, height: Any, width: Any, depth: Any = False
    ) -> Any:
        wanted = camera_request(camera_name, height, width)
        return session.query("render_camera", **wanted, depth=values.flag(depth, "depth"))

    def render_raw(
        self, session: EnvSession, /, cam: Any, h: Any, w: Any, depth: Any = False
    ) -> Any:
        """The same, under the names of RPent's earlier versions."""
        return self.render_camera(session, cam, h, w, depth)

    def reassemble_env_action(self, session: EnvSession, /, parts: Any) -> Any:
        checked = {
            name: values.numbers(part if np.iterable(part) else [part], name[:60], None)
            for name, part in values.table(parts, "parts").items()
        }
        return session.query("reassemble_env_action", parts=checked)

    def _about_camera(self, query: str) -> Callable[..., Any]:
        spec = self._kind.spec

        def ask(
            session: EnvSession,
            /,
            camera_name: Any,
            height: Any = spec.height,
            width: Any = spec.width,
        ) -> Any:
            return session.query(query, **camera_request(camera_name, height, width))

        return ask


def _asking(query: str) -> Callable[[EnvSession], Any]:
    return lambda session, /: session.query(query)
