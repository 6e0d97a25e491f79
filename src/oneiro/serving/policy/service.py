"""Answering a caller from that caller's own memory."""

from __future__ import annotations

from itertools import count

from oneiro.backend.noise import SceneNoise
from oneiro.core.interfaces import Scene
from oneiro.serving.policy.batcher import Batcher
from oneiro.serving.policy.served import Answer, Request, Served
from oneiro.serving.sessions import Call, Sessions
from oneiro.serving.settings import PolicyServerSettings


class Memory:
    """All that our policies carry through an episode is where they are in its noise."""

    def __init__(self, number: int) -> None:
        self.noise: SceneNoise | None = None

    def abort(self, closing: bool) -> None:
        self.noise = None

    async def close(self) -> None:
        self.noise = None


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
                return await self._batcher.answer(request, self._first_noise(scene), call)
        async with self.sessions.use(call) as memory:
            noise = self._first_noise(scene) if afresh or not memory.noise else memory.noise
            answer = await self._batcher.answer(request, noise, call)
            call.require_wanted()
            memory.noise = answer.noise
            return answer

    async def forget(self, call: Call) -> None:
        async with self.sessions.use(call) as memory:
            memory.noise = None

    def _first_noise(self, scene: Scene | None) -> SceneNoise:
        return SceneNoise([scene or Scene(self._seed, next(self._episodes))])
