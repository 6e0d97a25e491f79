"""Answering a caller from that caller's own memory."""

from __future__ import annotations

from itertools import count

from oneiro.backend.noise import SceneNoise
from oneiro.core.interfaces import Scene
from oneiro.serving.policy.batcher import Batcher
from oneiro.serving.policy.served import Answer, Progress, Request, Served
from oneiro.serving.sessions import Call, Sessions
from oneiro.serving.settings import PolicyServerSettings


class Memory:
    def __init__(self, number: int) -> None:
        self.progress: Progress | None = None

    def abort(self, closing: bool) -> None:
        self.progress = None

    async def close(self) -> None:
        self.progress = None


class PolicyService:
    def __init__(self, served: Served, settings: PolicyServerSettings) -> None:
        self.served, self.sessions = served, Sessions(Memory, settings)
        self._batcher = Batcher(served, settings.max_batch, settings.batch_wait_ms / 1000)
        self._seed, self._episodes = settings.seed, count()

    async def answer(
        self, call: Call, request: Request, afresh: bool = False, scene: Scene | None = None
    ) -> Answer:
        """A memory starts from the noise of `scene`, as in a local `eval`, or else new noise."""
        if call.session_id is None:  # They keep no memory, so need not wait for one another.
            with self.sessions.visit(call):
                progress = Progress(self._first_noise(scene), None)
                return await self._batcher.answer(request, progress, call)
        async with self.sessions.use(call) as memory:
            kept = None if afresh else memory.progress
            progress = kept or Progress(self._first_noise(scene), {})
            answer = await self._batcher.answer(request, progress, call)
            call.require_wanted()
            memory.progress = answer.progress
            return answer

    async def forget(self, call: Call) -> None:
        async with self.sessions.use(call) as memory:
            memory.progress = None

    def _first_noise(self, scene: Scene | None) -> SceneNoise:
        return SceneNoise([scene or Scene(self._seed, next(self._episodes))])
