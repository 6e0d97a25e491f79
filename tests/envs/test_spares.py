"""Simulators that outlast the stage which started them."""

import threading
import time
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np
from servers import STALL, counter_env, is_alive

from oneiro.core.interfaces import Scene
from oneiro.envs.handle import SimulatorLostError
from oneiro.envs.real import RealEnv
from oneiro.envs.spares import keeping_simulators

APART = replace(counter_env(apart=True), make_simulator=None)


def processes_of_a_stage(kind, workers=2):
    with closing(RealEnv(kind, (), workers)) as env:
        state = env.reset([Scene(0, number) for number in range(workers)]).state
        assert not state[:, :2].any()
        env.step(np.float32([[[1, 0]]] * workers))
        return set(state[:, 3].tolist())


def test_a_later_stage_gets_the_same_processes_and_they_end_with_the_command():
    with keeping_simulators():
        first = processes_of_a_stage(APART, 1)
        second = processes_of_a_stage(APART, 2)
        assert first < second == processes_of_a_stage(APART, 2)
    assert not any(map(is_alive, second))


def test_those_of_another_env_are_ended():
    other = replace(APART, launch=replace(APART.launch, timeout=29.0))
    with keeping_simulators():
        first = processes_of_a_stage(APART)
        assert not first & processes_of_a_stage(other, 1)
        assert not any(map(is_alive, first))


def test_a_users_own_env_is_not_kept():
    with keeping_simulators():
        assert not any(map(is_alive, processes_of_a_stage(replace(APART, imported=True), 1)))


def test_a_simulator_that_is_still_answering_is_ended(tmp_path, monkeypatch):
    monkeypatch.setenv("COUNTER_BUSY", str(busy := tmp_path / "busy"))

    def stall():
        with suppress(SimulatorLostError):
            env.step(np.float32([[[0, STALL]]]))

    with keeping_simulators():
        with closing(RealEnv(APART, (), 1)) as env:
            pid = env.reset([Scene(0, 0)]).state[0, 3]
            (stalled := threading.Thread(target=stall, daemon=True)).start()
            while not busy.exists():
                assert stalled.is_alive()
                time.sleep(0.01)
        assert not is_alive(pid)
