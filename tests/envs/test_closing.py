"""Closing an env from one thread while another waits for it."""

import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import chain, repeat

import numpy as np
import pytest
from scenes import DOT_ENV
from servers import COUNTER_SPEC, counter_env, serving

from oneiro.core.interfaces import Scene
from oneiro.core.interrupts import AbandonedError, result_of
from oneiro.core.monitor import SILENT
from oneiro.envs.child import Child
from oneiro.envs.handle import SimulatorLostError, Stepper
from oneiro.envs.real import RealEnv
from oneiro.envs.registry import find_env
from oneiro.envs.remote import RemoteHandle
from oneiro.envs.vector import VectorEnv
from oneiro.envs.waiters import Waiters
from oneiro.serving.env.server import env_server
from oneiro.serving.settings import EnvServerSettings
from oneiro.wire.calls import Caller, NoAnswerError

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
    pools = chain([lambda size: threads], repeat(ThreadPoolExecutor))
    monkeypatch.setattr("oneiro.envs.waiters.ThreadPoolExecutor", lambda size: next(pools)(size))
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


def test_closing_ends_a_simulator_that_starts_just_after_it_was_closed():
    called, missed, started, ended = (threading.Event() for _ in range(4))

    def start():
        called.set()
        missed.wait(PATIENCE)
        started.set()
        return ended.wait(PATIENCE)

    waiters = Waiters([lambda: (ended if started.is_set() else missed).set()])
    call = waiters.submit(start)
    assert called.wait(PATIENCE)
    waiters.close()
    assert call.result()


def test_a_simulator_that_starts_and_answers_just_after_it_was_closed_is_closed_again():
    called, missed, steps = threading.Event(), threading.Event(), []

    def start():
        called.set()
        missed.wait(PATIENCE)
        steps.append("started")

    def close():
        steps.append("closed")
        missed.set()
        call.result(PATIENCE)

    waiters = Waiters([close])
    call = waiters.submit(start)
    assert called.wait(PATIENCE)
    waiters.close()
    assert steps == ["closed", "started", "closed"]


def test_a_stalled_server_is_asked_once_for_each_session_and_for_all_at_once(monkeypatch):
    together, asked = threading.Barrier(2, timeout=PATIENCE), []
    with serving(env_server(counter_env(), EnvServerSettings())) as url:
        env = RealEnv(find_env(url), (), 2)
        env.reset([Scene(0, 0), Scene(0, 1)])
        monkeypatch.setattr(Caller, "call_aside", lambda *given: asked.append(together.wait()))
        env.close()
        env.close()
    assert len(asked) == 2


def test_a_stream_keeps_its_descriptor_until_its_reader_has_left(monkeypatch):
    ours, theirs = socket.socketpair()
    reading, descriptors = threading.Event(), []

    def wake_late(channel):
        reading.set()
        theirs.recv(2**16), theirs.recv(1)  # The request, and then the shutdown.
        threading.Event().wait(0.05)
        descriptors.append(ours.fileno())
        raise EOFError

    monkeypatch.setattr("oneiro.envs.remote.Channel.receive", wake_late)
    handle = RemoteHandle("http://127.0.0.1:1", COUNTER_SPEC, PATIENCE, training=False)
    handle._stream, before = ours, ours.fileno()
    with theirs:
        outcome = begun(lambda: handle.run(np.zeros((1, 2)), ()))
        assert reading.wait(PATIENCE)
        handle.close()
        assert isinstance(outcome.result(PATIENCE), SimulatorLostError)
    assert (descriptors, ours.fileno()) == ([before], -1)


def test_a_simulator_is_ended_though_ctrl_c_cut_the_first_try_short(monkeypatch):
    def interrupt(*given):
        raise KeyboardInterrupt

    child = Child(sys.executable, os.environ)
    monkeypatch.setattr(subprocess.Popen, "wait", interrupt)
    with pytest.raises(KeyboardInterrupt):
        child.end(grace=1)
    monkeypatch.undo()
    assert begun(child.end).result(PATIENCE) < 0


def test_a_session_is_closed_though_the_answer_to_opening_it_was_lost(monkeypatch):
    def lose_answer(caller):
        raise NoAnswerError("It hung up.")

    asked = []
    monkeypatch.setattr(Caller, "open_session", lose_answer)
    monkeypatch.setattr(Caller, "call_aside", lambda caller, method: asked.append(method))
    handle = RemoteHandle("http://127.0.0.1:1", COUNTER_SPEC, PATIENCE, training=False)
    with pytest.raises(SimulatorLostError):
        handle.reset(Scene(0, 0), ())
    handle.close()
    assert asked == ["session.close"]
