"""Many clients on one `serve env tabletop`, while simulators are killed and clients vanish.

python benchmarks/soak.py --clients 32 --seconds 300

Each client plays every episode on a simulator of its own too, and compares each frame and state.
It prints one JSON object, and exits with 1 if `faults` is not empty.
"""

from __future__ import annotations

import json
import math
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import tyro

from oneiro.core.errors import OneiroError
from oneiro.core.interfaces import Scene
from oneiro.data.steps.folder import RecordsFolder
from oneiro.envs.channel import Channel
from oneiro.envs.handle import Stepper
from oneiro.envs.tabletop.simulator import Tabletop
from oneiro.envs.tabletop.spec import MAX_STEPS, SPEC
from oneiro.wire.calls import SIMULATOR_LOST, Caller, RefusalError

CHUNK, SECONDS_TO_HANG, SECONDS_BETWEEN_LOOKS = 8, 120.0, 0.25
MOST_GROWTH, SECONDS_TO_JUDGE_MEMORY = 0.1, 120


@dataclass(frozen=True)
class Settings:
    clients: int = 32
    """Every other one speaks RPent's JSON, and the rest our binary encoding."""
    seconds: float = 300
    kill_every: float = 5
    """Mean seconds between two kills of a simulator."""
    vanish_every: float = 150
    """Mean seconds until a client walks away from its session, in the middle of a call."""
    idle: float = 20
    """The server's --session-timeout-s."""
    seed: int = 0


class Vanished(Exception):
    pass


class Soak:
    def __init__(self, settings: Settings, url: str, server: psutil.Process, records: Path) -> None:
        self.settings, self.url, self.server = settings, url, server
        self.deadline = math.inf
        self._playing: set[str] = set()
        self.faults: list[str] = []
        self.counts: Counter[str] = Counter()
        self.slowest = 0.0
        self.simulators: set[psutil.Process] = set()
        self.usage: list[tuple[float, ...]] = []
        self.played: dict[int, tuple[str, int]] = {}
        self.recorded: dict[int, tuple[str, int]] = {}
        self._records, self._read = RecordsFolder(records), set[int]()
        self._scenes, self._lock = count(), threading.Lock()

    def client(self, number: int) -> None:
        chance = np.random.default_rng([self.settings.seed, number])
        mirror, in_binary = Stepper(Tabletop()), number % 2 == 0
        while time.monotonic() < self.deadline:
            leaves_at = time.monotonic() + chance.exponential(self.settings.vanish_every)
            with (
                closing(Caller(self.url, in_binary=in_binary, timeout_s=SECONDS_TO_HANG)) as caller,
                ExitStack() as held,
            ):
                try:
                    caller.open_session()
                    stream = None
                    if in_binary:
                        stream = Channel(held.enter_context(caller.open_stream()))
                        stream.connection.settimeout(SECONDS_TO_HANG)
                    while time.monotonic() < self.deadline:
                        self._episode(caller, stream, mirror, chance, leaves_at)
                    caller.call("session.close")
                except Vanished:
                    self._count("clients vanished")
                except (OneiroError, OSError, AssertionError) as error:
                    self.faults.append(f"client {number}: {error}")
                    return

    def watch(self) -> None:
        """Kills simulators, and notes what the server holds, from when every client is playing."""
        chance = random.Random(self.settings.seed)
        while len(self._playing) < self.settings.clients and not self.faults:
            time.sleep(SECONDS_BETWEEN_LOOKS)
        self.deadline = time.monotonic() + self.settings.seconds
        while time.monotonic() < self.deadline:
            time.sleep(SECONDS_BETWEEN_LOOKS)
            children, largest = self.server.children(), 0
            self.simulators.update(children)
            for child in children:
                with suppress(psutil.Error):
                    largest = max(largest, child.memory_info().rss)
            held = self.server.memory_info().rss / 2**20, largest / 2**20
            self.usage.append((*held, self.server.num_fds(), self.server.num_threads()))
            chance.shuffle(children)
            while children and self._kill_is_due(chance):
                with suppress(psutil.NoSuchProcess):
                    children.pop().kill()
                    self._count("simulators killed")
            self.read_records()

    def read_records(self) -> None:
        """As they are finished, since the server keeps only the latest."""
        for number in set(self._records.numbers()) - self._read:
            with suppress(OneiroError):
                record = self._records.read_episode(number)
                if record.outcome is not None:
                    self._read.add(number)
                    self.recorded[int(record.label.split()[-1])] = record.outcome, record.steps

    def _kill_is_due(self, chance: random.Random) -> bool:
        """Counted by the clock, as a busy machine makes the looks rarer."""
        spent = self.settings.seconds - (self.deadline - time.monotonic())
        due = self.counts["simulators killed"] + 2 * chance.random()
        return spent / self.settings.kill_every > due

    def _episode(
        self,
        caller: Caller,
        stream: Channel | None,
        mirror: Stepper,
        chance: np.random.Generator,
        leaves_at: float,
    ) -> None:
        def vanish() -> None:
            raise Vanished

        def ask(method: str, *args: Any) -> Any:
            began = time.monotonic()
            if method == "oneiro.run":  # As our own client sends it.
                stream.send([*args, None, False])
                reply = vanish() if began > leaves_at else caller.result_of(method, stream.receive)
            else:
                reply = caller.call_polling(vanish if began > leaves_at else None, method, *args)
            self.slowest = max(self.slowest, time.monotonic() - began)
            if began > leaves_at:  # The reply was quicker than the client.
                vanish()
            return reply

        scene = Scene(self.settings.seed, next(self._scenes))
        noise, steps, succeeded = chance.choice([0, 0.5]), 0, False
        try:
            first, wanted = ask("oneiro.reset", scene), mirror.reset(scene, SPEC.cameras)
            assert np.array_equal(first["frames"], wanted.frames), f"crossed frames in {scene}"
            self._playing.add(threading.current_thread().name)
            while steps < MAX_STEPS and not succeeded:
                actions = mirror.expert_actions(CHUNK) + chance.normal(0, noise, (CHUNK, 4))
                if stream:
                    told = ask("oneiro.run", actions)
                    seen = told["frames"][0], told["states"][0], told["success"]
                else:
                    last, _, success, _, _ = ask("env.chunk_step", actions)
                    seen = [last["main_images"], last["wrist_images"]], last["states"], success
                wanted = mirror.run(actions, SPEC.cameras)
                truth = wanted.frames[0], wanted.states[0], wanted.success
                assert all(map(np.array_equal, seen, truth)), f"crossed state in {scene}"
                steps, succeeded = steps + CHUNK, wanted.success.any()
                self._count("chunks compared")
        except RefusalError as error:
            if error.code != SIMULATOR_LOST:
                raise
            self._count("episodes lost to a kill")
        else:
            self.played[scene.number] = "success" if succeeded else "failure", steps

    def _count(self, name: str) -> None:
        with self._lock:
            self.counts[name] += 1


def judge(soak: Soak) -> dict[str, Any]:
    if lost := [scene for scene, end in soak.played.items() if soak.recorded.get(scene) != end]:
        soak.faults.append(f"finished episodes without their record: {lost[:10]}")
    if soak.counts["episodes lost to a kill"] > soak.counts["simulators killed"]:
        soak.faults.append("more episodes were lost than simulators were killed")
    # In the first fifth the server is still loading libraries and filling its buffers.
    fifths = [np.median(part, axis=0) for part in np.array_split(np.array(soak.usage), 5)]
    names = "server MiB", "largest simulator MiB", "server files", "server threads"
    held = {name: [round(part[n]) for part in fifths] for n, name in enumerate(names)}
    for name in names[:2] if soak.settings.seconds >= SECONDS_TO_JUDGE_MEMORY else ():
        if held[name][-1] > (1 + MOST_GROWTH) * held[name][1]:
            soak.faults.append(f"{name} grew from {held[name][1]} to {held[name][-1]}")
    return {
        "episodes finished": len(soak.played),
        **soak.counts,
        "simulators seen": len(soak.simulators),
        "slowest call s": round(soak.slowest, 1),
        "median in each fifth of the run": held,
        "faults": soak.faults,
    }


def main(settings: Settings) -> None:
    flags = {
        "--max-sessions": 8 * settings.clients,
        "--session-timeout-s": settings.idle,
        "--session-sweep-s": settings.idle / 10,
    }
    command = [sys.executable, "-m", "oneiro", "serve", "env", "tabletop", "--parent-watch"]
    command += [str(word) for pair in flags.items() for word in pair]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryDirectory() as records,
        subprocess.Popen([*command, "--records", records], **pipes) as server,
        ThreadPoolExecutor(settings.clients) as threads,
    ):
        url = server.stdout.readline().split()[-1]
        soak = Soak(settings, url, psutil.Process(server.pid), Path(records))
        clients = threads.map(soak.client, range(settings.clients))
        soak.watch()
        list(clients)

        swept_by = time.monotonic() + 2 * settings.idle + 10
        while (left := soak.server.children()) and time.monotonic() < swept_by:
            time.sleep(SECONDS_BETWEEN_LOOKS)
        if left:
            soak.faults.append(f"{len(left)} simulators outlived their sessions")
        server.communicate(timeout=SECONDS_TO_HANG)  # It closes stdin, which stops the server.
        if server.returncode:
            soak.faults.append(f"the server exited with status {server.returncode}")
        if orphans := [child.pid for child in soak.simulators if child.is_running()]:
            soak.faults.append(f"orphans: {orphans}")
        soak.read_records()
    print(json.dumps(judge(soak), indent=1))
    raise SystemExit(bool(soak.faults))


if __name__ == "__main__":
    main(tyro.cli(Settings))
