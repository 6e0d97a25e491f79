"""Workers that start their next episode without waiting for the slowest."""

import threading
import time
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np
import pytest
from scenes import DOT_ENV, make_policy

from oneiro.core.errors import OneiroError
from oneiro.core.interrupts import AbandonedError, result_of
from oneiro.data.dataset import Dataset
from oneiro.envs.handle import SimulatorLostError, Stepper
from oneiro.envs.real import RealEnv
from oneiro.evaluation.real.measure import play_scenes
from oneiro.policies.registry import ARCHITECTURES, BUILT_IN
from oneiro.rollout.actors import Player, open_player
from oneiro.rollout.collect import collect
from oneiro.rollout.lanes import Lanes
from oneiro.rollout.settings import CollectSettings

PATIENCE = 60


def one_to_a_worker(kind, at_reset=lambda scene: None):
    """That env as LIBERO runs, but in threads."""

    class Watched(Stepper):
        def reset(self, scene, cameras):
            at_reset(scene)
            return super().reset(scene, cameras)

    return replace(kind, make_simulator=None, connect=lambda: Watched(kind.make_simulator()))


def held_until(last):
    """Scene 0 goes on only when another worker has begun that one."""
    reached = threading.Event()

    def at_reset(scene):
        if scene.number == last:
            reached.set()
        assert scene.number or reached.wait(PATIENCE)

    return at_reset


def outcomes(kind, workers, known=None, filmed=0):
    with closing(RealEnv(kind, (), workers)) as env:
        player = open_player("random", kind, "cpu")
        return play_scenes(env, player, 0, 6, {} if known is None else known, filmed=filmed)


def collected(kind, out, workers, **settings):
    settings = CollectSettings(policy="expert", frames="png", noise=(0.3,), **settings)
    dataset = collect(kind, settings, out, workers=workers, resume=True)
    return [
        (episode.scene, episode.replay, episode.actions.tobytes(), episode.frames.tobytes())
        for episode in dataset.stream(range(len(dataset)))
    ]


def test_an_evaluation_goes_on_past_a_slow_episode_with_the_same_outcomes():
    alone, (film,) = outcomes(one_to_a_worker(DOT_ENV), 1, filmed=1)
    together, (again,) = outcomes(one_to_a_worker(DOT_ENV, held_until(5)), 2, filmed=1)
    assert together == alone
    assert len({outcome.scene for outcome in alone}) > 1
    np.testing.assert_array_equal(film.frames, again.frames)


@pytest.mark.parametrize(
    "settings", [{"episodes": 5}, {"episodes": 9, "replays": 1, "limit": 9}], ids=str
)
def test_a_collection_goes_on_past_a_slow_episode_with_the_same_data(tmp_path, settings):
    alone = collected(one_to_a_worker(DOT_ENV), tmp_path / "one", 1, **settings)
    slow = one_to_a_worker(DOT_ENV, held_until(3))
    assert collected(slow, tmp_path / "two", 2, **settings) == alone
    assert len(alone) == settings.get("limit", 5)


def test_an_evaluation_keeps_the_later_episodes_that_finished_before_a_loss():
    wait = held_until(3)

    def at_reset(scene):
        wait(scene)
        if scene.number == 0:
            raise SimulatorLostError("The simulator fell over.")

    known = {}
    with pytest.raises(OneiroError, match="fell over"):
        outcomes(one_to_a_worker(DOT_ENV, at_reset), 2, known)
    assert {"1", "2"} <= known.keys() <= set("12345")


def test_a_collection_keeps_the_scenes_before_a_loss_and_resumes(tmp_path):
    def at_reset(scene):
        if scene.number == 3:
            raise SimulatorLostError("The simulator fell over.")

    kind, out = one_to_a_worker(DOT_ENV), tmp_path / "broken"
    with pytest.raises(OneiroError, match="3 episodes are kept"):
        collected(one_to_a_worker(DOT_ENV, at_reset), out, 2, episodes=5)
    assert len(Dataset(out)) == 3
    assert collected(kind, out, 2, episodes=5) == collected(kind, tmp_path / "whole", 1, episodes=5)


def test_no_job_starts_after_one_has_failed():
    kind, failed, begun = one_to_a_worker(DOT_ENV), threading.Event(), []

    def job(env, number):
        begun.append(number)
        if number == 1:
            raise OneiroError("It failed.")
        failed.wait(PATIENCE)

    player = open_player("expert", kind, "cpu")
    with closing(RealEnv(kind, (), 2)) as env, Lanes(env, player) as lanes:
        results = [lanes.submit(job, number) for number in range(4)]
        with pytest.raises(AbandonedError):
            results[3]()
        failed.set()
    assert sorted(begun) == [0, 1]


def test_ctrl_c_ends_a_lane_that_waits_for_a_server():
    kind, waiting = one_to_a_worker(DOT_ENV), threading.Event()

    def job(env):
        waiting.set()
        result_of(Future())

    env, player = RealEnv(kind, (), 2), open_player("expert", kind, "cpu")
    with closing(env), suppress(KeyboardInterrupt), Lanes(env, player) as lanes:
        result = lanes.submit(job)
        waiting.wait(PATIENCE)
        raise KeyboardInterrupt
    with pytest.raises(AbandonedError):
        result()


def test_on_a_gpu_only_a_policy_that_is_not_tiny_needs_batches(tmp_path, monkeypatch):
    make_policy().save(tmp_path)
    monkeypatch.setattr("oneiro.rollout.actors._is_gpu", lambda device: True)
    assert not open_player(str(tmp_path), DOT_ENV, "cpu").needs_batches
    monkeypatch.setitem(ARCHITECTURES, BUILT_IN, replace(ARCHITECTURES[BUILT_IN], tiny=False))
    assert open_player(str(tmp_path), DOT_ENV, "cpu").needs_batches


@pytest.mark.parametrize(("needs_batches", "rows"), [(False, 1), (True, 3)])
def test_a_local_policy_acts_for_one_lane_at_a_time_unless_it_needs_batches(needs_batches, rows):
    class Still:
        spec, acting, seen = DOT_ENV.spec, threading.Lock(), set()

        def act(self, observation, noise):
            assert self.acting.acquire(blocking=False)
            self.seen.add(len(observation.rows))
            time.sleep(0.002)
            self.acting.release()
            return np.zeros((len(observation.rows), 8, self.spec.action.size), np.float32)

    player = Player("still", "", Still(), 8, needs_batches=needs_batches)
    with closing(RealEnv(one_to_a_worker(DOT_ENV), (), 3)) as env:
        play_scenes(env, player, 0, 6, {})
    assert max(Still.seen) == rows
