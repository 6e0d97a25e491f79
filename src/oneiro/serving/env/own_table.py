"""Our own methods: any scene, whole chunks, and only the frames that are asked for."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

from oneiro.core.errors import OneiroError
from oneiro.core.records import to_plain
from oneiro.envs.cameras import require_camera
from oneiro.envs.kind import EnvKind
from oneiro.envs.remote import Description
from oneiro.serving.env.session import MAX_CHUNK, EnvSession
from oneiro.wire import values


class OwnTable:
    def __init__(self, kind: EnvKind, max_steps: int | None) -> None:
        self._kind, self._max_steps = kind, max_steps

    def methods(self) -> dict[str, Callable[..., Any]]:
        return {
            "oneiro.reset": self.reset,
            "oneiro.run": self.run,
            "oneiro.expert_actions": self.expert_actions,
        }

    def describe(self, training: Any = False) -> dict[str, Any]:
        return dict(to_plain(Description.of(self._chosen(training))))

    def reset(
        self, session: EnvSession, /, scene: Any, cameras: Any = None, training: Any = False
    ) -> dict[str, Any]:
        kind, scene = self._chosen(training), values.scene_numbers(scene, "scene")
        return session.reset(kind, scene, self._cameras(cameras), kind.horizon(scene))._asdict()

    def run(
        self, session: EnvSession, /, actions: Any, cameras: Any = None, record: Any = False
    ) -> dict[str, Any]:
        actions = values.numbers(actions, "actions", None, self._kind.spec.action.size)
        every_frame = values.flag(record, "record")
        return session.run("run", actions, self._cameras(cameras), every_frame)._asdict()

    def expert_actions(self, session: EnvSession, /, steps: Any) -> Any:
        if not self._kind.has_expert:
            raise OneiroError(f"{self._kind.name} has no scripted expert.")
        return session.expert_actions(values.whole_number(steps, "steps", 1, MAX_CHUNK))

    def _chosen(self, training: Any) -> EnvKind:
        return self._for_training if values.flag(training, "training") else self._kind

    @cached_property
    def _for_training(self) -> EnvKind:
        kind = self._kind
        return kind.for_training().lasting(self._max_steps) if kind.for_training else kind

    def _cameras(self, names: Any) -> list[str]:
        known = self._kind.spec.cameras
        if names is None:
            return list(known)
        if not isinstance(names, list) or len(names) > len(known):
            raise OneiroError(f"'cameras' must list some of: {', '.join(known)}.")
        return [require_camera(values.text(name, "cameras"), known) for name in names]
