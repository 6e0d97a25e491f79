"""A pool for CPU-bound jobs, which notices a worker's death at any moment."""

from __future__ import annotations

import pickle
import traceback
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from queue import SimpleQueue
from typing import Any, TypeVar

from oneiro.core.processes import follow_parent, start_worker

T = TypeVar("T")


def worker_pool(workers: int) -> Executor:
    """One worker is a thread, which costs nothing to start."""
    return ThreadPoolExecutor(1) if workers <= 1 else _ProcessPool(workers)


class _ProcessPool(Executor):
    """Each worker has a pipe of its own, which ends with it.

    Those of `ProcessPoolExecutor` share one. If one is killed while it sends a large result, as
    when memory runs out, that pool waits for the rest for ever.
    """

    def __init__(self, workers: int) -> None:
        self._most, self._threads = workers, ThreadPoolExecutor(workers)
        # Threads that each received for themselves would each keep the memory of a result.
        self._receiver = ThreadPoolExecutor(1)
        self._started: list[tuple[BaseProcess, Connection]] = []
        self._idle: SimpleQueue[Connection] = SimpleQueue()
        self._unfinished: set[Future[Any]] = set()

    def submit(self, job: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        if len(self._started) < min(self._most, len(self._unfinished) + 1):
            process, pipe = start_worker(_work)
            self._started.append((process, pipe))
            self._idle.put(pipe)
        future = self._threads.submit(self._run, partial(job, *args, **kwargs))
        self._unfinished.add(future)
        future.add_done_callback(self._unfinished.discard)
        return future

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        # After an error nobody reads the results. If it is the closing of a dropped generator,
        # the garbage collector may be running this in the very thread that would be waited for.
        self.shutdown(wait=error_type is None)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Jobs that are not waited for are killed."""
        try:
            self._threads.shutdown(wait, cancel_futures=cancel_futures)
        finally:
            self._kill_workers()
        self._receiver.shutdown(wait)
        for process, pipe in self._started:
            process.join()
            if wait:  # Otherwise a thread may still be reading it.
                pipe.close()

    def _kill_workers(self) -> None:
        for process, _ in self._started:
            process.kill()

    def _run(self, job: Callable[[], T]) -> T:
        # Arrays go beside the pickle, since copying them into it would stall every other thread.
        arrays: list[pickle.PickleBuffer] = []
        message = pickle.dumps(job, 5, buffer_callback=arrays.append)  # Its error is the job's.
        pipe = self._idle.get()
        try:
            pipe.send((message, len(arrays)))
            for array in arrays:
                pipe.send_bytes(array.raw())
            pipe.poll(None)
            result: T
            result, error, where = self._receiver.submit(pipe.recv).result()
        except Exception as lost:  # Whatever it was, half a message may be left in the pipe.
            self._kill_workers()  # The work has failed, so nobody should wait for the others.
            raise BrokenExecutor("A worker process has ended.") from lost
        finally:
            self._idle.put(pipe)
        if error is not None:
            raise error from RuntimeError(where)
        return result


def _work(pipe: Connection) -> None:
    follow_parent()
    try:
        while True:
            pipe.send(_outcome(_next_job(pipe)))
    except (EOFError, ConnectionError):
        return


def _next_job(pipe: Connection) -> Callable[[], Any]:
    message, count = pipe.recv()
    arrays = [bytearray(pipe.recv_bytes()) for _ in range(count)]
    job: Callable[[], Any] = pickle.loads(message, buffers=arrays)
    return job


def _outcome(job: Callable[[], T]) -> tuple[T | None, Exception | None, str]:
    """A traceback cannot be pickled, so it goes as text."""
    try:
        return job(), None, ""
    except Exception as error:
        return None, error, traceback.format_exc()
