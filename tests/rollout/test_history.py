"""A policy that reads several consecutive steps gets the true ones, wherever it is run."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from scenes import DOT_ENV, SPEC, DotSimulator, counters, dot_episode, write_dataset
from servers import Log, serving

from oneiro.api.policy import LoadedPolicy
from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Observation, Scene
from oneiro.core.residual import BaseRecord
from oneiro.data.corpus import Corpus
from oneiro.envs.real import RealEnv
from oneiro.nn.dinov2 import open_encoder
from oneiro.policies.acting import History
from oneiro.policies.frozen import FrozenPolicy, open_frozen
from oneiro.policies.remote.link import Description
from oneiro.rollout import actors
from oneiro.rollout.collect import collect
from oneiro.rollout.encoding import EpisodeEncoder
from oneiro.rollout.recording import play
from oneiro.rollout.settings import CollectSettings
from oneiro.serving.policy.served import Served
from oneiro.serving.policy.server import policy_server
from oneiro.serving.settings import PolicyServerSettings
from oneiro.world_model.latent.config import LatentSize, LatentWorldConfig

HISTORY, NEEDS = 3, replace(SPEC, cameras=("right",))


class Timed(DotSimulator):
    def state(self):
        return np.array([self.steps], np.float32)


ENV = replace(DOT_ENV, make_simulator=Timed)


class Watcher:
    """Notes the episode and the steps that each call shows it."""

    spec, chunk = NEEDS, 4

    def __init__(self):
        self.shown = set()

    def act(self, observation, noise=None):
        moments = (*observation.earlier, observation)
        assert len(moments) <= HISTORY
        for row in range(len(observation.rows)):
            episodes, steps = zip(*(counters(one.frames[row, 0]) for one in moments), strict=True)
            assert [one.state[row, 0] for one in moments] == list(steps)
            (episode,) = set(episodes)
            self.shown.add((episode, *[steps[0]] * (HISTORY - len(steps)), *steps))
        return np.zeros((len(observation.rows), self.chunk, 2), np.float32)

    def frozen(self, *_):
        record = BaseRecord("watcher", "0", self.chunk)
        return FrozenPolicy("The watcher", NEEDS, record, lambda _: self, history=HISTORY)


def expected(lengths, chunk):
    return {
        (episode, *(max(0, step - back) for back in (2, 1, 0)))
        for episode, length in enumerate(lengths)
        for step in range(0, length, chunk)
    }


def played(name, chunk=None):
    player, scenes = actors.open_player(name, ENV, "cpu", chunk), [Scene(0, n) for n in range(3)]
    with closing(RealEnv(ENV)) as env:
        return [len(episode) for episode in play(env, scenes, player.actor(env, scenes), False)]


@pytest.mark.parametrize("chunk", [1, 2, 4])
def test_in_a_simulator_while_other_episodes_end(monkeypatch, chunk):
    monkeypatch.setattr(actors, "open_frozen", (watcher := Watcher()).frozen)
    assert played("watcher", chunk) == [12, 20, 12]
    assert watcher.shown == expected([12, 20, 12], chunk)


@pytest.mark.parametrize("scheme", ["http", "ws"])
def test_behind_our_server(monkeypatch, scheme):
    monkeypatch.setattr("oneiro.policies.frozen.require_named", lambda *_: None)
    served = Served(watcher := Watcher(), Description(NEEDS, 4, "0", (), history=HISTORY))
    with serving(policy_server(served, PolicyServerSettings(), Log())) as url:
        url = url.replace("http", scheme)
        assert open_frozen(url, offered=SPEC).history == HISTORY
        lengths = played(url)
        assert watcher.shown == expected(lengths, 4)
        policy = LoadedPolicy(open_frozen(url, offered=SPEC), "cpu")
        policy(first := {"right": dot_episode(0, 2).frames[0, 1], "state": [0]}, "push")
        policy(first, "push", earlier=[first])  # Only one action of the chunk was run.
        with pytest.raises(OneiroError, match="observations of 3 consecutive steps"):
            policy(first, "push")
    with pytest.raises(OneiroError, match="up to 2 before this one as 'earlier'"):
        served.read({}, lambda message: None)


def test_collect_stores_every_step_that_the_policy_may_read(monkeypatch, tmp_path):
    monkeypatch.setattr(actors, "open_frozen", Watcher().frozen)
    settings = CollectSettings(policy="watcher", episodes=1, observe="calls", frames="png")
    assert collect(ENV, settings, tmp_path / "data").observed_every == 1


@pytest.mark.parametrize("chunk", [1, 2, 4])
def test_from_a_dataset_for_a_residual(monkeypatch, tiny_encoder, tmp_path, chunk):
    (watcher := Watcher()).chunk, lengths, encoded = chunk, [9, 12, 6], []
    episodes = [dot_episode(number, length) for number, length in enumerate(lengths)]
    timed = [replace(e, states=np.arange(len(e), dtype=np.float32)[:, None]) for e in episodes]
    corpus = Corpus([write_dataset(tmp_path / "data", timed)], SPEC.cameras, True)
    encoder = open_encoder(tiny_encoder).load(torch.device("cpu"))
    encoder.register_forward_pre_hook(lambda _, given: encoded.extend(given[0][:, 0].numpy()))
    config = LatentWorldConfig(corpus.spec, LatentSize(encoder.vit.size, 0), chunk, 12)
    EpisodeEncoder(corpus, config, encoder, watcher.frozen()).encode(range(3))
    assert watcher.shown == expected(lengths, chunk)
    assert sorted(map(counters, encoded)) == sorted((seen[0], seen[-1]) for seen in watcher.shown)

    monkeypatch.setattr("oneiro.data.dataset.Dataset.observed_every", 4)
    with pytest.raises(OneiroError, match="reads 3 consecutive steps"):
        EpisodeEncoder(corpus, config, encoder, watcher.frozen()).encode(range(3))


def test_from_python_and_on_a_robot():
    called, stepped, episode = Watcher(), Watcher(), dot_episode(0, 9)
    policy, history, seen = LoadedPolicy(called.frozen(), "cpu"), History(HISTORY), []
    for step, frames in enumerate(episode.frames):
        now = {"right": frames[1], "state": [step]}
        whole = history.add(Observation(np.arange(1), frames[None, 1:], np.array([[step]]), ("",)))
        if step % 4 == 0:
            policy(now, "push", earlier=seen)
            stepped.act(whole)
        seen.append(now)
    assert called.shown == stepped.shown == expected([9], 4)
