"""Playing scenes in workers that each start their next one without waiting for the others."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import count
from queue import SimpleQueue
from typing import Any, Self, TypeVar

from oneiro.core.interrupts import AbandonedError, abandoned_at, result_of
from oneiro.envs.real import RealEnv
from oneiro.rollout.actors import Player

T = TypeVar("T")


class Lanes:
    """A lane is a part of an env that plays one batch after another.

    Each simulator that has a process to itself is a lane with a thread, and its batch is one scene.
    So no episode depends on which others are under way. In any other env, or for a policy that
    needs whole batches, there is one lane, which plays in the caller's thread.
    """

    def __init__(self, env: RealEnv, player: Player) -> None:
        parts = [env] if player.needs_batches else env.split()
        self.count, self.capacity = len(parts), parts[0].capacity
        self._env, self._idle = env, SimpleQueue[RealEnv]()
        for part in parts:
            self._idle.put(part)
        self._threads = ThreadPoolExecutor(self.count, "lane") if self.count > 1 else None
        self._numbers, self._first_failed, self._stop = count(), math.inf, threading.Event()

    def submit(self, job: Callable[..., T], *arguments: Any) -> Callable[[], T]:
        """The next idle lane calls `job(env, *arguments)`. Returns what waits for the result.

        Ask for results in this order. After a job has failed, no later one starts.
        """
        if self._threads is None:
            return partial(job, self._env, *arguments)
        future: Future[T] = self._threads.submit(self._run, next(self._numbers), job, arguments)
        return partial(result_of, future)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if self._threads is None:
            return
        self._stop.set()
        if failure:
            self._env.close()  # Or a lane would first wait for its simulator's answer.
        self._threads.shutdown(cancel_futures=True)

    def _run(self, number: int, job: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        if number > self._first_failed:
            raise AbandonedError
        part = self._idle.get()
        try:
            with abandoned_at(self._stop):
                return job(part, *arguments)
        except BaseException:
            self._first_failed = min(self._first_failed, number)
            raise
        finally:
            self._idle.put(part)
