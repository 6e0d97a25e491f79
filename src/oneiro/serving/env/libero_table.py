"""RPent's methods for LIBERO, which `tabletop` and users' environments answer too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from oneiro.core.interfaces import Scene
from oneiro.envs.handle import Report
from oneiro.envs.kind import EnvKind
from oneiro.serving.env.rpent import camera_request, require_one_task
from oneiro.serving.env.session import EnvSession
from oneiro.serving.settings import EnvServerSettings
from oneiro.wire import values
from oneiro.wire.roles import camera_roles

# RPent's agent takes far more steps than a policy, and its client expects this limit.
AGENT_STEPS = 10_000


class LiberoTable:
    def __init__(self, kind: EnvKind, settings: EnvServerSettings) -> None:
        self._kind, self._scene = kind, Scene(settings.seed, 0)
        self._limit = settings.max_episode_steps or (AGENT_STEPS if kind.tasks else kind.max_steps)
        roles = camera_roles(kind.spec.cameras)
        self._cameras = [roles[role] for role in ("main", "wrist") if role in roles]
        self._has_wrist = "wrist" in roles

    def methods(self) -> dict[str, Callable[..., Any]]:
        return {
            "env.get_env_meta": self.get_env_meta,
            "env.reset": self.reset,
            "env.step": self.step,
            "env.chunk_step": self.chunk_step,
            "env.raw_obs": lambda session, /: session.query("raw_obs"),
            "env.render_camera": self.render_camera,
            "env.get_camera_meta": self.get_camera_meta,
            "env.get_task_language": lambda session, /: session.episode.instruction,
            "env.cached_image": lambda session, /: session.main_image,
        }

    def get_env_meta(self, session: EnvSession, /) -> dict[str, Any]:
        """RPent's client refuses a server that adds any key."""
        require_one_task(self._kind)
        return {
            "suite": self._kind.meta.get("suite", self._kind.name),
            "task": self._kind.meta.get("task", 0),
            "seed": self._scene.seed,
            "max_episode_steps": self._limit,
        }

    def reset(self, session: EnvSession, /) -> list[Any]:
        require_one_task(self._kind)
        report = session.reset(self._kind, self._scene, self._cameras, self._limit)
        return [self._observations(session, report)[-1], {}]

    def step(self, session: EnvSession, /, action: Any) -> list[Any]:
        actions = values.numbers(action, "action", self._kind.spec.action.size)[None]
        *each, info = self._advance(session, "step", actions, False)
        return [*(part[0] for part in each), info]

    def chunk_step(
        self, session: EnvSession, /, actions: Any, return_all_frames: Any = False
    ) -> list[Any]:
        actions = values.numbers(actions, "actions", None, self._kind.spec.action.size)
        every_frame = values.flag(return_all_frames, "return_all_frames")
        observations, *rest = self._advance(session, "chunk_step", actions, every_frame)
        return [observations if every_frame else observations[-1], *rest]

    def render_camera(
        self,
        session: EnvSession,
        /,
        camera_name: Any = "agentview",
        height: Any = 1024,
        width: Any = 1024,
        depth: Any = False,
    ) -> Any:
        wanted = camera_request(camera_name, height, width)
        return session.query("render_camera", **wanted, depth=values.flag(depth, "depth"))

    def get_camera_meta(
        self,
        session: EnvSession,
        /,
        camera_name: Any = "agentview",
        height: Any = 256,
        width: Any = 256,
    ) -> Any:
        return session.query("get_camera_meta", **camera_request(camera_name, height, width))

    def _advance(
        self, session: EnvSession, command: str, actions: np.ndarray, every_frame: bool
    ) -> list[Any]:
        report = session.run(command, actions, self._cameras, every_frame)
        ran, observations = len(report.success), self._observations(session, report)
        terminated = report.success.copy()
        truncated = np.arange(session.episode.steps - ran, session.episode.steps) + 1 >= self._limit
        reward = terminated.astype(np.float32)
        if report.ended:  # The client still expects an entry for each action.
            terminated[-1] |= not truncated[-1]
            unrun = len(actions) - ran
            terminated, truncated = (np.pad(f, (0, unrun), "edge") for f in (terminated, truncated))
            reward = np.pad(reward, (0, unrun))
            observations += observations[-1:] * unrun
        info = {
            "steps": ran,
            "success": session.episode.succeeded,
            "violations": session.violated(report),
            "interrupted": ran < len(actions) and not report.ended,
        }
        return [observations, reward, terminated, truncated, info]

    def _observations(self, session: EnvSession, report: Report) -> list[dict[str, Any]]:
        session.main_image = report.frames[-1, 0].copy()  # A view would keep the whole chunk.
        return [
            {
                "main_images": views[0],
                "wrist_images": views[-1] if self._has_wrist else None,
                "states": state,
                "task_descriptions": report.instruction,
            }
            for views, state in zip(report.frames, report.states, strict=True)
        ]
