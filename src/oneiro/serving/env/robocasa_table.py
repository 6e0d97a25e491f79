"""RPent's methods for RoboCasa. Its observations hold no pictures: those are asked for apart."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from oneiro.core.interfaces import Scene
from oneiro.envs.kind import EnvKind
from oneiro.serving.env.rpent import camera_request, require_one_task
from oneiro.serving.env.station import Station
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
            "env.get_terminated": lambda station, /: station.episode.succeeded,
            "env.get_task_language": lambda station, /: station.episode.instruction,
            "env.render_camera": self.render_camera,
            "env.render_raw": self.render_raw,
            "env.get_camera_meta": self._about_camera("get_camera_meta"),
            "env.get_camera_transform": self._about_camera("get_camera_transform"),
            "env.get_action_dim": lambda station, /: self._kind.spec.action.size,
            "env.reassemble_env_action": self.reassemble_env_action,
            "env.close": lambda station, /: station.close(),
            **{f"env.{name}": _asking(name) for name in PLAIN_QUERIES},
        }

    def get_env_meta(self, station: Station, /) -> dict[str, Any]:
        """RPent's client refuses a server that adds any key."""
        require_one_task(self._kind)
        return {
            self._settings.task_key: self._kind.meta["task_name"],
            "split": self._kind.meta["split"],
            "seed": self._settings.seed,
            "camera_h": self._kind.spec.height,
            "camera_w": self._kind.spec.width,
        }

    def reset(self, station: Station, /) -> Any:
        require_one_task(self._kind)
        scene = Scene(self._settings.seed, station.resets)
        cameras = self._kind.spec.cameras if station.recording else ()
        # RPent's agent lets go and backs away after a success, and does not count its steps.
        station.reset(self._kind, scene, cameras, self._kind.horizon(scene), endless=True)
        return station.query("raw_obs")

    def step(self, station: Station, /, action: Any) -> list[Any]:
        actions = values.numbers(action, "action", self._kind.spec.action.size)[None]
        episode = station.episode
        filmed = (episode.steps + 1) % STEPS_PER_RECORDED_FRAME == 0
        station.run("step", actions, episode.cameras if filmed else ())
        reward, done, info = station.query("last_step")
        return [station.query("raw_obs"), reward, done or episode.steps >= episode.limit, info]

    def render_camera(
        self, station: Station, /, camera_name: Any, height: Any, width: Any, depth: Any = False
    ) -> Any:
        cam, h, w = camera_request(camera_name, height, width).values()
        return station.query("render_raw", cam=cam, h=h, w=w, depth=values.flag(depth, "depth"))

    def render_raw(self, station: Station, /, cam: Any, h: Any, w: Any, depth: Any = False) -> Any:
        """The same, under the names of RPent's earlier versions."""
        return self.render_camera(station, cam, h, w, depth)

    def reassemble_env_action(self, station: Station, /, parts: Any) -> Any:
        checked = {
            name: values.numbers(part if np.iterable(part) else [part], name[:60], None)
            for name, part in values.table(parts, "parts").items()
        }
        return station.query("reassemble_env_action", parts=checked)

    def _about_camera(self, query: str) -> Callable[..., Any]:
        spec = self._kind.spec

        def ask(
            station: Station,
            /,
            camera_name: Any,
            height: Any = spec.height,
            width: Any = spec.width,
        ) -> Any:
            return station.query(query, **camera_request(camera_name, height, width))

        return ask


def _asking(query: str) -> Callable[[Station], Any]:
    return lambda station, /: station.query(query)
