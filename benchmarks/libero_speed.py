"""CPU time of evaluating a two-camera policy on LIBERO, against the loop that renders every step.

    python benchmarks/libero_speed.py [--env libero/spatial/0] [--episodes 2] [--max-steps 220]

Needs `oneiro setup libero`, and Linux. Both sides count the policy's process and the simulator's.
The policy replays the scripted expert, shaken by an untrained network that sees both cameras: so
its episodes can succeed, and one wrong pixel would change all that follows.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from oneiro.core.interfaces import Observation, Scene
from oneiro.envs.kind import EnvKind
from oneiro.envs.process import SimulatorProcess
from oneiro.envs.real import RealEnv
from oneiro.envs.registry import find_env
from oneiro.evaluation.real.measure import measure
from oneiro.policies.config import MiniSize, PolicyConfig
from oneiro.policies.mini import MiniPolicy
from oneiro.rollout.actors import Player
from oneiro.rollout.recording import play

CHUNK, SHAKE, SEED = 8, 0.001, 1_000_000


class ShakenExpert:
    """For one episode at a time, in the order of `scripts`."""

    def __init__(self, kind: EnvKind, scripts: list[np.ndarray]) -> None:
        torch.manual_seed(0)
        self.spec, self.chunk = kind.spec, CHUNK
        self._network = MiniPolicy(PolicyConfig("mini", kind.spec, MiniSize(chunk=CHUNK)))
        self._scripts = iter([kind.spec.action.pad(s, kind.max_steps + CHUNK) for s in scripts])
        self.seen = hashlib.sha256()

    def begin(self) -> None:
        self._script = next(self._scripts)

    def act(self, observation: Observation[Any], noise: object = None) -> np.ndarray:
        planned, self._script = self._script[:CHUNK], self._script[CHUNK:]
        actions = planned + SHAKE * self._network.act(observation)
        for part in (observation.frames, observation.state, actions):
            self.seen.update(part.tobytes())
        return actions


class TimedEnv(RealEnv):
    def __init__(self, kind: EnvKind, policy: ShakenExpert) -> None:
        assert kind.launch is not None
        self._process, self._policy = SimulatorProcess(kind.launch), policy
        self.spent: Counter[str] = Counter()
        self.steps = 0
        super().__init__(replace(kind, connect=lambda: self._process))

    def reset(self, *arguments: Any) -> Any:
        self._policy.begin()
        with self.timing("resets"):
            return super().reset(*arguments)

    def step(self, actions: np.ndarray) -> Any:
        step = super().step(actions)
        self.steps += step.success.size
        return step

    @contextmanager
    def timing(self, name: str) -> Iterator[None]:
        began = self._cpu_seconds()
        yield
        self.spent[name] += self._cpu_seconds() - began

    def _cpu_seconds(self) -> float:
        threads = Path(f"/proc/{self._process.pid}/task").glob("*/schedstat")
        return time.process_time() + sum(int(t.read_text().split()[0]) for t in threads) / 1e9


def evaluate(kind: EnvKind, scripts: list[np.ndarray]) -> dict[str, Any]:
    policy = ShakenExpert(kind, scripts)
    with closing(TimedEnv(kind, policy)) as env, env.timing("all"):
        score = measure(env, Player("shaken", "", policy, CHUNK), SEED, len(scripts))
    return {
        "cpu_s_resets_aside": env.spent["all"] - env.spent["resets"],
        "cpu_s_with_resets": env.spent["all"],
        "steps": env.steps,
        "outcomes": score.outcomes,
        "hash_of_frames_states_and_actions": policy.seen.hexdigest()[:16],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="libero/spatial/0", help="one task")
    parser.add_argument("--episodes", type=int, default=2)
    parser.add_argument("--max-steps", type=int)
    args = parser.parse_args()
    torch.set_num_threads(1)
    kind = find_env(args.env).lasting(args.max_steps)
    assert kind.launch is not None
    # One core each: Mesa would otherwise draw on all of them.
    launch = replace(
        kind.launch, environ=kind.launch.environ | {"LP_NUM_THREADS": "0"}, timeout=600
    )

    with closing(RealEnv(replace(kind, launch=launch))) as env:
        env.look_through(())
        scenes = [Scene(SEED, number) for number in range(args.episodes)]
        played = (play(env, [s], lambda _: env.expert_actions(CHUNK), False) for s in scenes)
        scripts = [episode.actions for (episode,) in played]

    beside_this = launch.environ | {"PYTHONPATH": str(Path(__file__).parent)}
    plain = replace(launch, target="usual_libero:UsualLibero", environ=beside_this)
    ours, usual = (evaluate(replace(kind, launch=each), scripts) for each in (launch, plain))
    times = "cpu_s_resets_aside", "cpu_s_with_resets"
    result = {
        "env": kind.name,
        "versions": kind.versions,
        "oneiro": ours,
        "usual": usual,
        "identical": all(ours[key] == usual[key] for key in ours.keys() - times),
        "times_faster": {key.removeprefix("cpu_s_"): usual[key] / ours[key] for key in times},
    }
    print(json.dumps(result, indent=1))


if __name__ == "__main__":
    main()
