"""How busy `eval` and `collect` keep simulators that each have a process to themselves.

    python benchmarks/busy_workers.py --env libero/spatial/0 --policy POLICY [--beside CHECKOUT]
    python benchmarks/busy_workers.py

A worker is busy while its simulator is answering a call. The time runs from starting the workers to
closing them and the dataset. --beside also times the command lines of this checkout and of another,
and compares their outcomes. With no --env, simulators that only sleep stand in, so that 16 of them
need no 16 cores.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, closing
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from oneiro.core.interfaces import Scene
from oneiro.data.dataset import Dataset
from oneiro.data.episode import episode_hash
from oneiro.envs.handle import Handle, Stepper
from oneiro.envs.kind import EnvKind
from oneiro.envs.real import RealEnv
from oneiro.envs.registry import find_env
from oneiro.evaluation.real.measure import play_scenes
from oneiro.evaluation.results import read_evaluation
from oneiro.rollout import collect
from oneiro.rollout.actors import Player, open_player
from oneiro.rollout.settings import CollectSettings

SEED = 1_000_000
STEP_SECONDS, RESET_SECONDS, MAX_STEPS, SIDE = 0.04, 1.0, 220, 16
CHECKOUT = Path(__file__).resolve().parents[1]
# Its time leaves out importing PyTorch and starting CUDA.
TIMED_COMMAND = """
import sys, time, torch
from oneiro.cli.main import main
torch.zeros(1, device="cuda" if torch.cuda.is_available() else "cpu")
began = time.monotonic()
if not (status := main(sys.argv[1:])):
    print(time.monotonic() - began)
sys.exit(status)
"""


class Sleeper:
    """Half of its episodes succeed, after 70 to 130 steps. A step's time varies by a quarter."""

    def __init__(self, kind: EnvKind) -> None:
        self._spec = kind.spec

    def reset(self, scene: Scene) -> str:
        self._random, self._steps = np.random.default_rng(scene), 0
        self._needed = self._random.integers(70, 131) if self._random.random() < 0.5 else np.inf
        time.sleep(RESET_SECONDS)
        return "sleep"

    def step(self, action: np.ndarray) -> tuple[bool, np.ndarray]:
        self._steps += 1
        if self._steps % 4 == 0:  # Each waking would add a busy machine's delay.
            time.sleep(4 * STEP_SECONDS * self._random.uniform(0.75, 1.25))
        return self._steps >= self._needed, np.zeros(len(self._spec.cost_channels), bool)

    def render(self, camera: str) -> np.ndarray:
        return np.zeros((SIDE, SIDE, 3), np.uint8)

    def state(self) -> np.ndarray:
        return np.zeros(len(self._spec.state), np.float32)


class Timed:
    """A `Handle` that notes the seconds of each call."""

    def __init__(self, handle: Handle, seconds: list[float]) -> None:
        self._handle, self._seconds, self.close = handle, seconds, handle.close

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def timed(*arguments: Any) -> Any:
            began = time.monotonic()
            result = getattr(self._handle, name)(*arguments)
            self._seconds.append(time.monotonic() - began)
            return result

        return timed


class TimedLock:
    """A player's lock that adds up the seconds of waiting for it and of holding it."""

    def __init__(self, lock: AbstractContextManager[Any]) -> None:
        self._lock, self._began, self.seconds = lock, threading.local(), list[float]()

    def __enter__(self) -> None:
        self._began.at = time.monotonic()
        self._lock.__enter__()

    def __exit__(self, *failure: Any) -> None:
        self._lock.__exit__(*failure)
        self.seconds.append(time.monotonic() - self._began.at)


def sleeping_env() -> EnvKind:
    spec = find_env("tabletop").spec
    spec = replace(spec, height=SIDE, width=SIDE, cameras=spec.cameras[:1])
    kind = EnvKind("sleepers", spec, MAX_STEPS, None, {}, has_expert=False)
    return replace(kind, connect=lambda: Stepper(Sleeper(kind)))  # type: ignore[arg-type]


def evaluated(
    kind: EnvKind, player: Player, episodes: int, workers: int, _out: Path
) -> Iterable[bool]:
    with closing(RealEnv(kind, (), workers)) as env:
        return [one.success for one in play_scenes(env, player, SEED, episodes, {})[0]]


def collected(
    kind: EnvKind, player: Player, episodes: int, workers: int, out: Path
) -> Iterable[bool]:
    """The successes are read back only when they are asked for, after the clock has stopped."""
    settings = CollectSettings(policy=player.name, episodes=episodes, seed=SEED)
    with patch.object(collect, "open_player", return_value=player):
        dataset = collect.collect(kind, settings, out, workers=workers)
    return (one.succeeded for one in dataset.stream(range(episodes), ()))


def outcomes_in(command: str, out: Path) -> list[Any]:
    """Each episode's success, and for a dataset also its actions and states."""
    if command == "eval":
        return list(read_evaluation(out).outcomes)
    dataset = Dataset(out)
    return [(one.succeeded, episode_hash(one)) for one in dataset.stream(range(len(dataset)), ())]


COMMANDS = {"eval": evaluated, "collect": collected}


def time_workers(
    command: str, kind: EnvKind, args: argparse.Namespace, episodes: int
) -> dict[str, Any]:
    kind = kind.with_training_layouts() if command == "collect" else kind
    player, seconds = open_player(args.policy, kind, args.device), list[float]()
    timed = replace(kind, connect=lambda: Timed(kind.open(), seconds), for_training=None)
    with tempfile.TemporaryDirectory() as folder:
        began, lock, out = time.monotonic(), TimedLock(player.lock), Path(folder)
        outcomes = COMMANDS[command](timed, replace(player, lock=lock), episodes, args.workers, out)
        spent = time.monotonic() - began
        successes = sum(outcomes)
    return {
        "episodes": episodes,
        "successes": successes,
        "busy": round(sum(seconds) / (args.workers * spent), 3),
        "waiting_for_the_policy": round(sum(lock.seconds) / (args.workers * spent), 3),
        "episodes_per_second": round(episodes / spent, 3),
    }


def time_checkout(checkout: Path, command: str, args: argparse.Namespace) -> list[Any]:
    """Prints the speed of its whole command, and returns the outcomes."""
    paths = os.pathsep.join([str(checkout / "src"), os.environ.get("PYTHONPATH", "")])
    with tempfile.TemporaryDirectory() as folder:
        line = (
            command, args.env, "--policy", args.policy, "--episodes", args.beside_episodes,
            "--seed", SEED, "--workers", args.workers, "--device", args.device, "--out", folder,
            *(("--videos", 0) if command == "eval" else ()),
        )  # fmt: skip
        printed = subprocess.check_output(
            [sys.executable, "-c", TIMED_COMMAND, *map(str, line)],
            env=os.environ | {"PYTHONPATH": paths},
        )
        speed = args.beside_episodes / float(printed.split()[-1])
        print(f"{command} in {checkout}: {speed:.3f} episodes a second", flush=True)
        return outcomes_in(command, Path(folder))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env")
    parser.add_argument("--policy", default="random")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--episodes", type=int, nargs="+", default=[500])
    parser.add_argument("--workers", type=int, default=16)
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    parser.add_argument("--beside", type=Path)
    parser.add_argument("--beside-episodes", type=int, default=64)
    args = parser.parse_args()
    kind = find_env(args.env) if args.env else sleeping_env()
    if kind.make_simulator or (kind.launch and kind.launch.shared):
        parser.error(f"The simulators of {kind.name} share their processes. Name another --env.")
    for command in args.commands:
        for episodes in args.episodes:
            print(command, json.dumps(time_workers(command, kind, args, episodes)), flush=True)
        if args.beside:
            ours, theirs = (time_checkout(one, command, args) for one in (CHECKOUT, args.beside))
            print(f"The outcomes {'are the same' if ours == theirs else 'differ'}.", flush=True)


if __name__ == "__main__":
    main()
