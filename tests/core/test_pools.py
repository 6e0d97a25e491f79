"""The pool of worker processes."""

import operator
import os
import signal
import threading
import time
from concurrent.futures import BrokenExecutor
from multiprocessing import active_children
from multiprocessing.connection import Connection

import numpy as np
import pytest

from oneiro.core.pools import worker_pool

# As a worker is killed when memory runs out: with the start of a large result in its pipe.
DIE_WHILE_SENDING = f"""
import os, struct
from multiprocessing.connection import Connection
def send(pipe, data):
    os.write(pipe.fileno(), struct.pack("!i", len(data)) + bytes(data[:1]))
    os.kill(os.getpid(), {signal.SIGKILL})
Connection._send_bytes = send
"""


def test_a_worker_that_dies_halfway_through_a_result_breaks_its_job():
    with worker_pool(2) as pool, pytest.raises(BrokenExecutor):
        pool.submit(exec, DIE_WHILE_SENDING, {}).result(60)


def test_results_and_errors_come_back_and_no_worker_is_left():
    before = set(active_children())
    with worker_pool(2) as pool:
        assert pool.submit(os.getpid).result() != os.getpid()
        assert len(set(active_children()) - before) == 1
        assert list(pool.map(abs, range(-9, 0))) == list(range(9, 0, -1))
        assert len(set(active_children()) - before) <= 2
        with pytest.raises(ValueError, match="nine") as raised:
            pool.submit(int, "nine").result()
    assert "Traceback" in str(raised.value.__cause__)
    assert set(active_children()) <= before


def test_a_jobs_arrays_arrive_whole_and_writable():
    numbers = np.arange(600_000).reshape(100, -1)
    with worker_pool(2) as pool:
        for array in (numbers, numbers.T, numbers[:, ::7], numbers[:0]):
            doubled = pool.submit(operator.iadd, array, array.copy()).result()
            np.testing.assert_array_equal(doubled, 2 * array)


def test_no_job_reads_the_rest_of_a_result_that_did_not_fit_in_memory(monkeypatch):
    def run_out(pipe):
        os.read(pipe.fileno(), 5)
        raise MemoryError

    with worker_pool(2) as pool:
        monkeypatch.setattr(Connection, "recv", run_out)
        assert isinstance(pool.submit(bytes, 99).exception(60), BrokenExecutor)
        monkeypatch.undo()
        assert isinstance(pool.submit(abs, 1).exception(60), BrokenExecutor)


def test_a_job_that_cannot_be_pickled_says_so_and_spares_the_others():
    with worker_pool(2) as pool:
        with pytest.raises(TypeError, match="pickle"):
            pool.submit(repr, threading.Lock()).result(60)
        assert pool.submit(abs, -1).result(60) == 1


def test_an_error_kills_the_jobs_that_nobody_will_read():
    pool = worker_pool(2)
    sleeping = pool.submit(time.sleep, 30)
    with pytest.raises(KeyboardInterrupt), pool:
        raise KeyboardInterrupt
    assert isinstance(sleeping.exception(60), BrokenExecutor)


def test_a_generator_that_holds_a_pool_may_be_collected_by_the_pools_own_thread(monkeypatch):
    def holding():
        with worker_pool(2) as pool:
            yield pool

    generator, receive = holding(), Connection.recv

    def collecting(pipe):
        generator.close()
        return receive(pipe)

    monkeypatch.setattr(Connection, "recv", collecting)
    assert next(generator).submit(abs, -1).result(60) == 1
