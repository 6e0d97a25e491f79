"""Closing an env from one thread while another waits for it."""

import threading
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import replace

import pytest
from scenes import DOT_ENV

from oneiro.core.interfaces import Scene
from oneiro.core.interrupts import AbandonedError, result_of
from oneiro.core.monitor import SILENT
from oneiro.envs.handle import Stepper
from oneiro.envs.vector import VectorEnv

PATIENCE = 20


class SlowToWake(ThreadPoolExecutor):
    """Its threads take their first call only after it was shut down, as on a busy machine."""

    def __init__(self, size):
        self.asked, self.awake = threading.Event(), threading.Event()
        super().__init__(size, initializer=self.awake.wait)

    def submit(self, *call):
        future = super().submit(*call)
        self.asked.set()
        return future

    def shutdown(self, **how):
        super().shutdown(**how | {"wait": False})
        self.awake.set()
        super().shutdown()


def begun(work):
    """In a daemon, so that a wait with no end fails the test and no more."""
    outcome = Future()

    def run():
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_result(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome


def test_closing_ends_a_call_that_has_not_begun_and_starts_no_simulator(monkeypatch):
    threads, resets = SlowToWake(1), []
    monkeypatch.setattr("oneiro.envs.vector.ThreadPoolExecutor", lambda size: threads)
    monkeypatch.setattr(Stepper, "reset", lambda *given: resets.append(given))
    kind = replace(DOT_ENV, make_simulator=None, connect=lambda: Stepper(DOT_ENV.make_simulator()))
    env = VectorEnv(kind, 1, SILENT)
    outcome = begun(lambda: env.call("reset", {0: Scene(0, 0)}, ()))
    assert threads.asked.wait(PATIENCE)
    env.close()
    assert isinstance(outcome.result(PATIENCE), AbandonedError)
    assert not resets


def test_nobody_waits_for_a_call_that_was_cancelled():
    call = Future()
    outcome = begun(lambda: result_of(call))
    call.cancel()
    with pytest.raises(CancelledError):
        raise outcome.result(PATIENCE)
