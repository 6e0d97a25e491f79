"""Gathering the requests that wait into one pass of the policy."""

from __future__ import annotations

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from oneiro.core.errors import OneiroError
from oneiro.serving.policy.served import Answer, Progress, Request, Served
from oneiro.serving.sessions import Call

SECONDS_BETWEEN_CHECKS = 0.05


@dataclass(eq=False)
class _Waiting:
    request: Request
    progress: Progress
    answer: asyncio.Future[Answer]


class Batcher:
    """Only its one thread touches the policy."""

    def __init__(self, served: Served, max_batch: int, wait_s: float) -> None:
        self._served, self._max_batch, self._wait_s = served, max_batch, wait_s
        self._thread = ThreadPoolExecutor(1, "policy")
        self._queue: list[_Waiting] = []
        self._working: asyncio.Task[None] | None = None

    async def answer(self, request: Request, progress: Progress, call: Call) -> Answer:
        """A cancelled call returns at once, though a pass that has begun runs to its end."""
        waiting = _Waiting(request, progress, asyncio.get_running_loop().create_future())
        self._queue.append(waiting)
        if self._working is None or self._working.done():
            self._working = asyncio.create_task(self._work())
        try:
            while not waiting.answer.done():
                if call.cancelled.is_set():
                    raise OneiroError("The call was cancelled, and changed nothing.")
                await asyncio.wait([waiting.answer], timeout=SECONDS_BETWEEN_CHECKS)
            return waiting.answer.result()
        finally:
            waiting.answer.cancel()
            if waiting in self._queue:
                self._queue.remove(waiting)

    async def _work(self) -> None:
        await asyncio.sleep(self._wait_s)
        while self._queue:
            shape = self._queue[0].request.frames.shape
            alike = [waiting for waiting in self._queue if waiting.request.frames.shape == shape]
            batch = alike[: self._max_batch]
            self._queue = [waiting for waiting in self._queue if waiting not in batch]
            await self._pass(batch)

    async def _pass(self, batch: list[_Waiting]) -> None:
        requests, before = [each.request for each in batch], [each.progress for each in batch]
        try:
            running = self._thread.submit(self._served.answer, requests, before)
            answers = await asyncio.wrap_future(running)
        except Exception as error:
            if len(batch) > 1:  # One client's bad request must not fail the others'.
                await self._pass(batch[: len(batch) // 2])
                await self._pass(batch[len(batch) // 2 :])
            elif not batch[0].answer.done():
                batch[0].answer.set_exception(error)
            return
        for waiting, answer in zip(batch, answers, strict=True):
            if not waiting.answer.done():
                waiting.answer.set_result(answer)
