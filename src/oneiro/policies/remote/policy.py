"""Playing a batch of episodes with a policy server."""

from __future__ import annotations

import math
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Noise, Observation, Scene
from oneiro.core.interrupts import abandoned_at, in_daemon_thread, result_of
from oneiro.core.spec import Spec
from oneiro.core.vla import NO_OPTIONS, VlaOptions
from oneiro.policies.acting import require_earlier
from oneiro.policies.remote.link import Link, PolicyInput, Session
from oneiro.wire.arrays import MessageError
from oneiro.wire.urls import split_url

MAX_REQUESTS_AT_ONCE = 64
SEEDS_PER_UNIT = 2**24


class RemotePolicy:
    """Another's server does not say what its policy needs, so that is taken to be `offered`."""

    def __init__(self, url: str, offered: Spec, options: VlaOptions = NO_OPTIONS) -> None:
        self.url, self.link = url, _link(url)
        self.description = ours = self.link.description
        if ours:
            self.spec, self.chunk = ours.spec, ours.chunk
        else:
            cameras = options.cameras or self.link.usual_cameras(offered)
            self.spec = offered.with_cameras(cameras, "The environment")
            self.chunk = options.chunk or self.link.usual_chunk

    def actor(self, scenes: Sequence[Scene], chunk: int) -> RemoteActor:
        return RemoteActor(self, scenes, chunk)

    @property
    def reads_history(self) -> bool:
        return any(self.link.history)

    def act(self, observation: Observation[Any], noise: Noise | None = None) -> np.ndarray:
        """Each call is a session of its own, so `noise` chooses the server's."""
        rows = observation.rows
        draws = noise.normal(rows).abs().numpy() if noise else np.zeros(len(rows))
        scenes = [Scene(int(draw * SEEDS_PER_UNIT), 0) for draw in draws]
        with closing(self.actor(scenes, self.chunk)) as ask:
            return ask(replace(observation, rows=np.arange(len(rows))))


def _link(url: str) -> Link:
    if split_url(url, "ws", "wss", "http", "https").scheme.startswith("ws"):
        from oneiro.policies.remote.openpi import OpenpiLink

        return OpenpiLink(url)
    from oneiro.policies.remote.rpent import RpentLink

    return RpentLink(url)


class RemoteActor:
    """Asks for all rows at once, so that the server can batch them.

    A policy may see frames from within its last chunk. The chunk is then handed out in pieces that
    end at those frames, so that the environment renders them and no others.
    """

    def __init__(self, policy: RemotePolicy, scenes: Sequence[Scene], chunk: int) -> None:
        self._policy, self._scenes, self._chunk = policy, scenes, chunk
        self._piece = math.gcd(chunk, *policy.link.history)
        self._rows: dict[int, _Row] = {}
        self._threads = ThreadPoolExecutor(MAX_REQUESTS_AT_ONCE, "policy")
        # An actor is not told that its last episode has ended: it is only dropped.
        self.close = weakref.finalize(self, _close, self._rows, self._threads)

    def __call__(self, observation: Observation[Any]) -> np.ndarray:
        """[B, piece, D]"""
        live = observation.rows.tolist()
        for row in self._rows.keys() - live:
            self._rows.pop(row).close()
        for row in live:
            if row not in self._rows:
                self._rows[row] = _Row(self._policy, self._scenes[row], self._chunk, self._piece)
        try:
            asked = [
                self._threads.submit(self._rows[row].act, observation, place)
                for place, row in enumerate(live)
            ]
            return np.stack([result_of(answer) for answer in asked])
        except BaseException:
            # Side by side, since a stalled server takes seconds for each.
            wait([in_daemon_thread(self._rows.pop(row).close) for row in list(self._rows)])
            self.close()
            raise


class _Row:
    def __init__(self, policy: RemotePolicy, scene: Scene, chunk: int, piece: int) -> None:
        self._policy, self._scene, self._chunk, self._piece = policy, scene, chunk, piece
        self._pieces_back = [-step // piece for step in policy.link.history]
        self._frames: deque[np.ndarray] = deque(maxlen=max(self._pieces_back) + 1)
        self._planned = np.empty((0, 0), np.float32)
        self._session: Session | None = None
        self._calls, self._closed = count(), threading.Event()

    def act(self, observation: Observation[Any], place: int) -> np.ndarray:
        """`place` is this row's in the batch."""
        self._frames.appendleft(observation.frames[place])
        if not len(self._planned):
            # The first frame stands for those before it.
            past = [self._frames[min(back, len(self._frames) - 1)] for back in self._pieces_back]
            inputs = _input(observation, place)._replace(frames=np.stack(past))
            if (ours := self._policy.description) and ours.history > 1:
                require_earlier(observation, ours.history, next(self._calls), self._policy.url)
                earlier = observation.earlier[1 - ours.history :]
                inputs = inputs._replace(earlier=tuple(_input(one, place) for one in earlier))
            self._planned = self._ask(inputs)
        piece, self._planned = np.split(self._planned, [self._piece])
        return piece

    def close(self) -> None:
        self._closed.set()
        if self._session:
            self._session.close()

    def _begin(self) -> Session:
        self._session = self._policy.link.begin(self._policy.spec, self._scene)
        if self._closed.is_set():  # Another row failed meanwhile.
            self.close()
            raise OneiroError("The episode was given up.")
        return self._session

    def _ask(self, inputs: PolicyInput) -> np.ndarray:
        policy = self._policy
        with abandoned_at(self._closed):  # A session that is still opening cannot be closed.
            session = self._session or result_of(in_daemon_thread(self._begin))
        try:
            actions = session.ask(inputs)
        except MessageError as error:
            raise OneiroError(
                f"{policy.url} gave a bad reply in episode {self._scene.number}: {error} "
                "Check that its policy is one for this robot."
            ) from None
        if len(actions) < self._chunk:
            raise OneiroError(
                f"{policy.url} gives {len(actions)} actions, and {self._chunk} are to be run. "
                f"Pass --vla.chunk {len(actions)}, or fewer."
            )
        return actions[: self._chunk].astype(np.float32)


def _input(observation: Observation[Any], place: int) -> PolicyInput:
    state = None if observation.state is None else observation.state[place]
    return PolicyInput(observation.frames[place][None], state, observation.instructions[place])


def _close(rows: dict[int, _Row], threads: ThreadPoolExecutor) -> None:
    threads.shutdown(wait=False, cancel_futures=True)
    while rows:
        rows.popitem()[1].close()
