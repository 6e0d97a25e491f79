"""How busy `eval` and `collect` keep simulators that each have a process to themselves.

    python benchmarks/busy_workers.py --env libero/spatial/0 --policy POLICY [--workers 16]
    python benchmarks/busy_workers.py

Each command runs twice on the same scenes: in batches that wait for their slowest episode, as in
the first release, and in lanes. A worker is busy while its simulator is answering a call. With no
--env, simulators that only sleep stand in, so that 16 of them need no 16 cores.
"""

from __future__ import annotations

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from oneiro.core.interfaces import Scene
from oneiro.data.episode import episode_hash
from oneiro.envs.handle import Handle, Stepper
from oneiro.envs.kind import EnvKind
from oneiro.envs.real import RealEnv
from oneiro.envs.registry import find_env
from oneiro.evaluation.real.measure import play_scenes
from oneiro.rollout import collect
from oneiro.rollout.actors import Player, open_player
from oneiro.rollout.settings import CollectSettings

SEED = 1_000_000
STEP_SECONDS, RESET_SECONDS, MAX_STEPS, SIDE = 0.04, 1.0, 220, 16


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


def sleeping_env() -> EnvKind:
    spec = find_env("tabletop").spec
    spec = replace(spec, height=SIDE, width=SIDE, cameras=spec.cameras[:1])
    kind = EnvKind("sleepers", spec, MAX_STEPS, None, {}, has_expert=False)
    return replace(kind, connect=lambda: Stepper(Sleeper(kind)))  # type: ignore[arg-type]


def evaluated(kind: EnvKind, player: Player, episodes: int, workers: int) -> list[tuple[bool, Any]]:
    with closing(RealEnv(kind, (), workers)) as env:
        return [(one.success, one) for one in play_scenes(env, player, SEED, episodes, {})[0]]


def collected(kind: EnvKind, player: Player, episodes: int, workers: int) -> list[tuple[bool, Any]]:
    settings = CollectSettings(policy=player.name, episodes=episodes, seed=0)
    with (
        tempfile.TemporaryDirectory() as out,
        patch.object(collect, "open_player", return_value=player),
    ):
        dataset = collect.collect(kind, settings, Path(out), workers=workers)
        return [(one.succeeded, episode_hash(one)) for one in dataset.stream(range(episodes), ())]


COMMANDS = {"eval": evaluated, "collect": collected}


def compare(command: str, kind: EnvKind, args: argparse.Namespace) -> dict[str, Any]:
    kind = kind.with_training_layouts() if command == "collect" else kind
    player, seconds = open_player(args.policy, kind, args.device), list[float]()
    timed = replace(kind, connect=lambda: Timed(kind.open(), seconds), for_training=None)
    result: dict[str, Any] = {"command": command, "env": kind.name}
    outcomes = []
    for name, needs_batches in (("batches", True), ("lanes", False)):
        seconds.clear()
        began, own = time.monotonic(), replace(player, needs_batches=needs_batches)
        outcomes.append(COMMANDS[command](timed, own, args.episodes, args.workers))
        spent = time.monotonic() - began
        result[name] = {
            "busy": round(sum(seconds) / (args.workers * spent), 3),
            "episodes_per_second": round(args.episodes / spent, 3),
        }
    successes = sum(success for success, _ in outcomes[0])
    return result | {"successes": successes, "same_outcomes": outcomes[0] == outcomes[1]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env")
    parser.add_argument("--policy", default="random")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--episodes", type=int, default=320)
    parser.add_argument("--workers", type=int, default=16)
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    args = parser.parse_args()
    kind = find_env(args.env) if args.env else sleeping_env()
    for command in args.commands:
        print(json.dumps(compare(command, kind, args)), flush=True)


if __name__ == "__main__":
    main()
